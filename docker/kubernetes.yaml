# Two vLLM replicas behind a gateway. Push the images to your registry and name them below, then:
#   kubectl create secret generic omnictl --from-file=token=<(openssl rand -hex 16 | tr -d '\n')
#   kubectl apply -f docker/kubernetes.yaml
# A trainer connects to omnictl-gateway:7700, and sends its requests to rollout:8000.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout
spec:
  replicas: 2
  selector:
    matchLabels: {app: rollout}
  template:
    metadata:
      labels: {app: rollout}
    spec:
      containers:
        - name: vllm
          image: omnictl:vllm
          command: [omnictl, launch, --listen, "0.0.0.0:7700", --wait-for-gateway, --]
          args: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --enable-lora]
          env:
            - name: OMNICTL_TOKEN
              valueFrom:
                secretKeyRef: {name: omnictl, key: token}
          ports:
            - {name: http, containerPort: 8000}
            - {name: omnictl, containerPort: 7700}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          # The port opens once the engine has loaded its model.
          startupProbe:
            grpc: {port: 7700, service: liveness}
            periodSeconds: 5
            failureThreshold: 240
          livenessProbe:
            grpc: {port: 7700, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7700}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
# Requests go only to replicas that are ready.
apiVersion: v1
kind: Service
metadata:
  name: rollout
spec:
  selector: {app: rollout}
  ports:
    - {name: http, port: 8000}
---
# The gateway must also find those that are not: it is what makes them ready.
apiVersion: v1
kind: Service
metadata:
  name: rollout-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: rollout}
  ports:
    - {name: omnictl, port: 7700}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omnictl-gateway
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: omnictl-gateway}
  template:
    metadata:
      labels: {app: omnictl-gateway}
    spec:
      containers:
        - name: gateway
          image: omnictl:cpu
          command: [omnictl, gateway, --listen, "0.0.0.0:7700", --to, "dns://rollout-replicas:7700"]
          env:
            - name: OMNICTL_TOKEN
              valueFrom:
                secretKeyRef: {name: omnictl, key: token}
          ports:
            - {name: omnictl, containerPort: 7700}
          livenessProbe:
            grpc: {port: 7700, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7700}
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: omnictl-gateway
spec:
  selector: {app: omnictl-gateway}
  ports:
    - {name: omnictl, port: 7700}
