# Fine-tunes GPT-2 on four replicas, whose gradients are added up by aggregator pods.
# An administrator offers nodes for those: kubectl label node NODE autostage.dev/aggregation-slots=2
# Without a free slot the job trains with all-reduce. It reads corpus.txt from the output claim.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata:
  name: gpt2-aggregated
spec:
  entrypoint: autostage.runtime.huggingface:causal_lm
  params: {model: openai-community/gpt2, text: /output/corpus.txt, sequence_length: 512, warmup_steps: 50}
  training: {steps: 2000, globalBatchSize: 64, precision: bf16, maxGradNorm: 1.0, checkpointEverySteps: 200}
  devices: {type: gpu, min: 4, max: 4}
  parallelism: {replicas: 4, gradientExchange: aggregator}
  output: {claimName: runs}
