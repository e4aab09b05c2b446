# Proxies for a whole namespace, at amqplug:5672. They share no state, so scale by changing replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: amqplug
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: amqplug }
  template:
    metadata:
      labels: { app: amqplug }
    spec:
      # A Service named "http" would otherwise set HTTP_PORT.
      enableServiceLinks: false
      # Above the pause and the two timeouts together.
      terminationGracePeriodSeconds: 45
      containers:
        - name: amqplug
          image: amqplug # built from the Dockerfile beside this file
          args:
            - --config=/etc/amqplug/amqplug.toml
            - --listen=0.0.0.0
            - --workers=2
            - --log-format=json
            - --term-client-close-timeout=15
            - --term-timeout=20
            - amqp://rabbitmq-0.rabbitmq
            - amqp://rabbitmq-1.rabbitmq
            - amqp://rabbitmq-2.rabbitmq
          ports:
            - { name: amqp, containerPort: 5673 }
            - { name: metrics, containerPort: 15673 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 6
          lifecycle:
            # SIGTERM closes the port, so let the Service forget this pod first.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: 250m, memory: 1Gi }
            # limits.buffer_total, the largest message, 45 MiB, and the kernel's socket buffers.
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: config, mountPath: /etc/amqplug }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: amqplug } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: amqplug
spec:
  selector: { app: amqplug }
  ports:
    - { name: amqp, port: 5672, targetPort: amqp }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: amqplug
data:
  amqplug.toml: |
    [limits]
    buffer_total = "512MiB"
