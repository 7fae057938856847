# A router, one prefill worker and two decode workers. docs/hosts.md says how to make the image and the secret.
# A headless service gives each worker a name that outlasts its pod, so the router finds it again after a restart.

apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  MODEL: ibm-granite/granite-4.0-350m
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, part: router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the router judges health itself, and sooner
  selector: {app: baton, part: worker}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
spec:
  replicas: 1 # sessions and stored responses live in the router
  selector:
    matchLabels: {app: baton, part: router}
  template:
    metadata:
      labels: {app: baton, part: router}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70 # beyond --drain-timeout
      containers:
        - name: router
          image: baton:0.1.0
          args:
            - route
            - --host=0.0.0.0
            - --prefill=http://baton-prefill-0.baton-workers:30000
            - --decode=http://baton-decode-0.baton-workers:30000
            - --decode=http://baton-decode-1.baton-workers:30000
          envFrom:
            - secretRef: {name: baton-keys}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 512Mi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-prefill
spec:
  serviceName: baton-workers
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: baton, part: worker, role: prefill}
  template:
    metadata:
      labels: {app: baton, part: worker, role: prefill}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70
      containers:
        - name: worker
          image: baton:0.1.0
          args:
            - serve
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-port=8999
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton-keys}
          ports:
            - {name: http, containerPort: 30000}
            - {name: bootstrap, containerPort: 8998}
            - {name: transfer, containerPort: 8999}
          readinessProbe: # no liveness probe: a worker ends itself when it is stuck
            httpGet: {path: /health, port: http}
          resources:
            limits: {cpu: "4", memory: 4Gi} # threads and the KV pool follow these
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-decode
spec:
  serviceName: baton-workers
  replicas: 2 # each is named in the router's flags
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: baton, part: worker, role: decode}
  template:
    metadata:
      labels: {app: baton, part: worker, role: decode}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: baton, role: decode}
      containers:
        - name: worker
          image: baton:0.1.0
          args:
            - serve
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --disaggregation-mode=decode
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton-keys}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {cpu: "4", memory: 4Gi}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
