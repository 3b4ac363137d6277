# Has Argo replace a step's pod that is deleted or evicted, which ends with 143 or 137:
#   kubectl patch configmap -n kubeflow workflow-controller-configmap --patch-file deploy/argo-retries.yaml
# It replaces `workflowDefaults`, for all pipelines. All but the last two lines are what Kubeflow
# Pipelines 2.17 installs, so if you have changed your own, add those two to it instead.
data:
  workflowDefaults: |
    spec:
      ttlStrategy:
        secondsAfterCompletion: 3600
        secondsAfterSuccess: 3600
        secondsAfterFailure: 3600
      templateDefaults:
        retryStrategy:
          limit: '2'
          retryPolicy: Always
          expression: lastRetry.status == "Error" || lastRetry.exitCode in ["137", "143"]
