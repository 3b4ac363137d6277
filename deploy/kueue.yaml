# Two optional Kueue queues for `kubeflow.queue`. Set the quotas to what your project has, then:
#   kubectl apply -n NAMESPACE -f deploy/kueue.yaml
#
# tpuflow       admits a job when its chips are within the quota.
# tpuflow-flex  also has Dynamic Workload Scheduler provide the nodes: `capacity: flex-start`.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: tpuflow  # no node labels, because each job selects its own nodes
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: tpuflow
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [google.com/tpu, nvidia.com/gpu, cpu, memory]
      flavors:
        - name: tpuflow
          resources:
            - {name: google.com/tpu, nominalQuota: 64}
            - {name: nvidia.com/gpu, nominalQuota: 16}
            - {name: cpu, nominalQuota: 100000}
            - {name: memory, nominalQuota: 1000Ti}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: tpuflow
spec:
  clusterQueue: tpuflow
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ProvisioningRequestConfig
metadata:
  name: tpuflow-flex
spec:
  provisioningClassName: queued-provisioning.gke.io
  managedResources: [google.com/tpu, nvidia.com/gpu]
  podSetMergePolicy: IdenticalWorkloadSchedulingRequirements
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: AdmissionCheck
metadata:
  name: tpuflow-flex
spec:
  controllerName: kueue.x-k8s.io/provisioning-request
  parameters:
    apiGroup: kueue.x-k8s.io
    kind: ProvisioningRequestConfig
    name: tpuflow-flex
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: tpuflow-flex
spec:
  namespaceSelector: {}
  admissionChecksStrategy:
    admissionChecks:
      - name: tpuflow-flex
  resourceGroups:
    - coveredResources: [google.com/tpu, nvidia.com/gpu, cpu, memory]
      flavors:
        - name: tpuflow
          resources:
            - {name: google.com/tpu, nominalQuota: 256}
            - {name: nvidia.com/gpu, nominalQuota: 64}
            - {name: cpu, nominalQuota: 100000}
            - {name: memory, nominalQuota: 1000Ti}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: tpuflow-flex
spec:
  clusterQueue: tpuflow-flex
