# The small protocols of docs/results.md.
- configs: &three [../small/cifar50.yaml, ../small/mixed.yaml, ../small/signs.yaml]
- configs: *three
  set: {method: simplecil, method_args.head: both}

# Against other methods.
- configs: &cifar50 [../small/cifar50.yaml]
  set: {method_args.head: both}
  vary: {method: [ranpac, l2p, dualprompt, coda_prompt, cl_lora, lora, ewc, lwf, er, derpp, icarl]}

# Learning features.
- configs: *cifar50
  set: {method_args.head: both, probes: [knn, linear]}
  vary: {method: [ssl_finetune, der, si, pnn, lump, cassle, co2l]}
- configs: *cifar50
  set: {method: ssl_finetune, method_args.head: both, probes: [knn, linear]}
  vary: {method_args.base_loss: [moco, swav]}
