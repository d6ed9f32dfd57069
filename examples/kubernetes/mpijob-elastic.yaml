# An elastic job, under Kubeflow's MPI operator. Change the workers' replicas while it runs; the
# operator keeps discover_hosts.sh current.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: regression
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
              command:
                - horovodrun
                - --min-np=1
                - --max-np=4
                - --host-discovery-script=/etc/mpi/discover_hosts.sh
                # The script prints bare names, so this repeats slotsPerWorker.
                - --slots-per-host=1
                - python
                - elastic_regression.py
              args: [--steps, "100000"]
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
