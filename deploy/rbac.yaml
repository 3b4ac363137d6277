# Lets a run's steps start and watch their workers, and deploy. Apply it in each namespace with runs:
#   kubectl apply -n NAMESPACE -f deploy/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tpuflow-launcher
rules:
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [create, get, list, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list]  # create, to ask in a dry run whether a worker would be admitted
  # For `deploy.to: kserve` alone. A retirement stops the service, so nothing deletes it.
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [create, get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tpuflow-launcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tpuflow-launcher
# An account in `kubeflow.service_account` needs this role and KFP's own: see docs/kubeflow.md.
subjects:
  - kind: ServiceAccount
    name: pipeline-runner  # standalone Kubeflow Pipelines
  - kind: ServiceAccount
    name: default-editor  # multi-user Kubeflow
