# A proxy in each of an application's pods. As a sidecar (Kubernetes 1.29 or later) it starts before the
# application and stops after it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      # A Service named "http" would otherwise set HTTP_PORT.
      enableServiceLinks: false
      initContainers:
        - name: amqplug
          image: amqplug # built from the Dockerfile beside this file
          restartPolicy: Always
          args:
            - --config=/etc/amqplug/amqplug.toml
            - --listen=localhost
            - --workers=1
            - amqp://rabbitmq
          ports:
            - { name: metrics, containerPort: 15673 }
          # No readiness probe: a broker outage should not take the application out of its Service.
          startupProbe:
            httpGet: { path: /healthz, port: 15673 }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: 15673 }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            # limits.buffer_total, the largest message, 45 MiB, and the kernel's socket buffers.
            limits: { memory: 384Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: amqplug-config, mountPath: /etc/amqplug }
            - { name: amqplug-tmp, mountPath: /tmp }
      containers:
        - name: shop
          image: shop # your application
          env:
            - { name: AMQP_HOST, value: localhost }
            - { name: AMQP_PORT, value: "5673" }
      volumes:
        - { name: amqplug-config, configMap: { name: amqplug-sidecar } }
        - { name: amqplug-tmp, emptyDir: {} }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: amqplug-sidecar
data:
  amqplug.toml: |
    # AMQP stays inside the pod, but probes and scrapes come from outside it.
    [http]
    address = "0.0.0.0"

    [limits]
    buffer_total = "128MiB"
