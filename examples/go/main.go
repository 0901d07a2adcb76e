// A client of omnictl.v1 that is generated from the protos alone. README.md says how to build it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "example.com/client/gen/omnictl/v1"
)

const usage = "usage: client [-to ADDRESS] status | reload PATH | add-lora NAME PATH | push FILE | push-lora NAME FOLDER"

func main() {
	to := flag.String("to", "127.0.0.1:7700", "a replica or a gateway")
	flag.Parse()
	if err := run(*to, flag.Args()); err != nil {
		if why := reason(err); why != "" {
			fmt.Fprintf(os.Stderr, "%s: %s\n", why, status.Convert(err).Message())
		} else {
			fmt.Fprintln(os.Stderr, err)
		}
		os.Exit(1)
	}
}

func run(address string, args []string) error {
	conn, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	if token := os.Getenv("OMNICTL_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}

	switch {
	case len(args) == 1 && args[0] == "status":
		return printStatus(ctx, conn)
	case len(args) == 2 && args[0] == "reload":
		return reload(ctx, conn, args[1])
	case len(args) == 3 && args[0] == "add-lora":
		return addLora(ctx, conn, args[1], args[2])
	case len(args) == 2 && args[0] == "push":
		return push(ctx, conn, args[1], nil)
	case len(args) == 3 && args[0] == "push-lora":
		return pushLora(ctx, conn, args[1], args[2])
	}
	return errors.New(usage)
}

// A replica's reply has one entry, and a gateway's has one for each of its replicas.
func printStatus(ctx context.Context, conn *grpc.ClientConn) error {
	reply, err := pb.NewEngineServiceClient(conn).GetStatus(ctx, &pb.GetStatusRequest{})
	for _, replica := range reply.GetReplicas() {
		var loras []string
		for _, lora := range replica.Loras {
			loras = append(loras, lora.Name)
		}
		fmt.Printf("%s: %s, ready %t, version %d, adapters %v\n",
			replica.Header.Replica, replica.Engine, replica.Ready, replica.Header.Version, loras)
	}
	return err
}

// The path is on the engine's disk.
func reload(ctx context.Context, conn *grpc.ClientConn, path string) error {
	update := &pb.Update{Source: &pb.Update_Path{Path: path}}
	reply, err := pb.NewWeightServiceClient(conn).UpdateWeights(ctx, &pb.UpdateWeightsRequest{Update: update})
	for _, done := range reply.GetReplicas() {
		fmt.Printf("%s: version %d, %d tensors\n", done.Header.Replica, done.Version, done.Tensors)
	}
	return err
}

func addLora(ctx context.Context, conn *grpc.ClientConn, name, path string) error {
	reply, err := pb.NewLoraServiceClient(conn).AddLora(ctx, &pb.AddLoraRequest{Name: name, Path: path})
	for _, done := range reply.GetReplicas() {
		fmt.Printf("%s: %s at version %d\n", done.Header.Replica, name, done.Version)
	}
	return err
}

// reason gives an error's stable name, such as SHAPE_MISMATCH. It is empty if the error is not omnictl's own.
func reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "omnictl" {
			return info.Reason
		}
	}
	return ""
}
