package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"google.golang.org/grpc"

	pb "example.com/client/gen/omnictl/v1"
)

const chunkBytes = 2 << 20

var dtypes = map[string]pb.Dtype{
	"F32": pb.Dtype_DTYPE_FLOAT32, "BF16": pb.Dtype_DTYPE_BFLOAT16, "F16": pb.Dtype_DTYPE_FLOAT16,
}

// push sends tensors from this program's memory, into which it has read a safetensors file. lora is nil for weights.
func push(ctx context.Context, conn *grpc.ClientConn, file string, lora *pb.LoraTarget) error {
	data, tensors, err := readTensors(file)
	if err != nil {
		return err
	}
	client := pb.NewWeightServiceClient(conn)
	id, err := upload(ctx, client, data)
	if err != nil {
		return err
	}
	offer := &pb.Offer{Buffers: []*pb.Buffer{{Kind: &pb.Buffer_UploadId{UploadId: id}}}, Tensors: tensors}
	update := &pb.Update{Source: &pb.Update_Offer{Offer: offer}, Lora: lora}
	reply, err := client.UpdateWeights(ctx, &pb.UpdateWeightsRequest{Update: update})
	for _, done := range reply.GetReplicas() {
		fmt.Printf("%s: version %d, %d tensors\n", done.Header.Replica, done.Version, done.Tensors)
	}
	return err
}

func pushLora(ctx context.Context, conn *grpc.ClientConn, name, folder string) error {
	config, err := os.ReadFile(filepath.Join(folder, "adapter_config.json"))
	if err != nil {
		return err
	}
	lora := &pb.LoraTarget{Name: name, PeftConfig: string(config)}
	return push(ctx, conn, filepath.Join(folder, "adapter_model.safetensors"), lora)
}

func upload(ctx context.Context, client pb.WeightServiceClient, data []byte) (string, error) {
	stream, err := client.UploadTensors(ctx)
	if err != nil {
		return "", err
	}
	for rest := data; len(rest) > 0 && err == nil; {
		chunk := rest
		if len(chunk) > chunkBytes {
			chunk = chunk[:chunkBytes]
		}
		err = stream.Send(&pb.UploadTensorsRequest{Size: uint64(len(data)), Data: chunk})
		rest = rest[len(chunk):]
	}
	if err != nil && err != io.EOF { // After EOF, the reply has the server's reason.
		return "", err
	}
	reply, err := stream.CloseAndRecv()
	return reply.GetUploadId(), err
}

// readTensors gives the bytes of all the tensors, and where each tensor lies in them.
func readTensors(file string) ([]byte, []*pb.OfferedTensor, error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, nil, err
	}
	if len(content) < 8 || binary.LittleEndian.Uint64(content) > uint64(len(content)-8) {
		return nil, nil, fmt.Errorf("%s is no safetensors file", file)
	}
	start := 8 + binary.LittleEndian.Uint64(content)
	var header map[string]struct {
		Dtype   string
		Shape   []uint64
		Offsets [2]uint64 `json:"data_offsets"`
	}
	if err := json.Unmarshal(content[8:start], &header); err != nil {
		return nil, nil, err
	}
	delete(header, "__metadata__")
	var tensors []*pb.OfferedTensor
	for name, entry := range header {
		spec := &pb.TensorSpec{Name: name, Dtype: dtypes[entry.Dtype], Shape: entry.Shape}
		tensors = append(tensors, &pb.OfferedTensor{Spec: spec, Shards: []*pb.Shard{{Offset: entry.Offsets[0]}}})
	}
	return content[start:], tensors, nil
}
