# A rank in each pod, with no operator, launcher or ssh. Make the job's key first:
#   kubectl create secret generic digits --from-literal=key="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  # A headless service gives each pod a name: JOB-INDEX.SUBDOMAIN.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A rank that is started again cannot rejoin the others.
  backoffLimit: 0
  template:
    spec:
      subdomain: digits
      restartPolicy: Never
      containers:
        - name: rank
          image: horovod-ng-example
          command: [python, digits.py]
          env:
            - name: HOROVOD_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # The same number as completions and parallelism.
            - name: HOROVOD_SIZE
              value: "2"
            - name: HOROVOD_RENDEZVOUS
              value: digits-0.digits:29400
            - name: HOROVOD_SECRET_KEY
              valueFrom:
                secretKeyRef:
                  name: digits
                  key: key
            # PyTorch counts the node's cores, and not the pod's limit.
            - name: OMP_NUM_THREADS
              value: "1"
          resources:
            limits:
              cpu: 1
              memory: 2Gi
