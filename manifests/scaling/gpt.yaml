# A GPT of GPT-2's size, for `autostage scale --cluster nodes.yaml` or a machine with GPUs.
# gpt.py, beside this file, is the ConfigMap gpt-code.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata:
  name: gpt
spec:
  entrypoint: gpt:job
  params: {layers: 12, width: 768, context: 1024, vocabulary: 32768, sequences: 1000000}
  code: {configMap: gpt-code}
  training: {steps: 1000, globalBatchSize: 64, precision: bf16, maxGradNorm: 1.0, loaderWorkers: 1}
  devices: {type: gpu, min: 1, max: 8}
