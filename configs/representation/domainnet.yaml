# DomainNet, Domain-IL: 345 classes in 6 domains, the largest first.
dataset: wltjr1007/DomainNet
label_column: label
task_column: domain
task_order: [real, quickdraw, painting, sketch, infograph, clipart]
probes: [knn, linear]
