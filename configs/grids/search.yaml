# The search for each method's learning rate: three rates, on the first two tasks of cifar50, scored on validation.
- configs: &cifar50 [../small/cifar50.yaml]
  set: {eval_split: validation, num_classes: 20, num_tasks: 2, bf16_base: true, method_args.train_tasks: all}
  vary: {method: [nhlora, nhlora_paper], learning_rate: &rates [0.0007, 0.002, 0.006]}
- configs: *cifar50
  set: &both {eval_split: validation, num_classes: 20, num_tasks: 2, bf16_base: true, method_args.head: both}
  vary: {method: [ranpac, coda_prompt, cl_lora, joint], learning_rate: *rates}
- configs: *cifar50
  set: *both
  vary: {method: [lora, cassle, co2l, ewc, lwf, er, derpp, icarl], learning_rate: [0.0002, 0.0007, 0.002]}
- configs: *cifar50
  set: *both
  vary: {method: [l2p, dualprompt], learning_rate: [0.002, 0.006, 0.02]}
- configs: *cifar50
  set: *both
  vary: {method: [ssl_finetune], learning_rate: [0.00007, 0.0002, 0.0007]}
- configs: *cifar50
  set: *both
  vary: {method: [lump], learning_rate: [0.00002, 0.00007, 0.0002]}

# The kinds of retention.
- configs: [../small/cifar50.yaml, ../small/signs.yaml]
  set: {eval_split: validation, bf16_base: true, method_args.train_tasks: all}
  vary: {method_args.retention: [features, relations, predictor]}
