# kubectl create secret generic dropnet --from-literal=api-key="$(openssl rand -hex 24)"
# kubectl apply -f serve/kubernetes.yaml
# kubernetes-gpu.yaml moves it to a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dropnet
spec:
  replicas: 2
  selector:
    matchLabels: { app: dropnet }
  template:
    metadata:
      labels: { app: dropnet }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 65
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dropnet
          # Build the Dockerfile's cpu target, push it to your registry, and name it here.
          image: registry.invalid/dropnet:0.1.0
          ports:
            - { name: http, containerPort: 3000 }
          env:
            - name: DROPNET_API_KEY
              valueFrom:
                secretKeyRef: { name: dropnet, key: api-key }
            # To rotate the key, add the new one to the secret as more-keys, and restart.
            - name: DROPNET_API_KEYS
              valueFrom:
                secretKeyRef: { name: dropnet, key: more-keys, optional: true }
            # Your own, from the volume below. Empty means the shipped models, and no detection.
            - { name: DROPNET_MODELS, value: "" } # such as /models/shop-model
            - { name: DROPNET_DETECTORS, value: "" } # such as /models/people.onnx
            # The process sees all of the node's cores, whatever its share is.
            - name: DROPNET_THREADS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits: { memory: 3Gi }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until the pod has left the Service's endpoints.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - name: models
          # For your own model and detector, replace the next line with the one after it.
          emptyDir: {}
          # persistentVolumeClaim: { claimName: dropnet-models, readOnly: true }
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: dropnet
spec:
  selector: { app: dropnet }
  ports:
    - { name: http, port: 80, targetPort: http }
