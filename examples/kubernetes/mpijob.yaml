# A fixed set of ranks, under Kubeflow's MPI operator. horovodrun needs no MPI here: it uses the
# operator's hostfile and ssh keys, and waits for workers that are not up yet.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: digits-mpi
spec:
  slotsPerWorker: 1
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: horovod-ng-example
              # -np is the workers' replicas times slotsPerWorker.
              command: [horovodrun, -np, "2", --hostfile, /etc/mpi/hostfile, python, digits.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            # With no command, the operator starts sshd.
            - name: worker
              image: horovod-ng-example
              resources:
                limits:
                  cpu: 2
                  memory: 2Gi
