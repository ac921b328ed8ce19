model:
  name: brpn-lite
  input_size: 160
  backbone: test_efficientnet
  pretrained: false
  frozen_stride: 0
  frozen_depthwise: true
  backbone_lr_factor: 0.2
  channels: 8
  fusion: true
  fused:
  - 8
  - 16
  - 32
  stride: 8
  depthwise: true
  classifier: ga-svm
  svm_fitness: 0.995
  shortlist: 800
  proposal_nms: 0.65
  proposals: 150
  pools:
  - - 7
    - 7
  - - 10
    - 4
  - - 4
    - 10
  roi_align: true
  pool_channels: 2
  joint_scores: true
  hidden: 16
data:
  classes: null
  merge: {}
  ignore: []
  terms: null
  selection_share: 0.15
  hold_out_selection: false
  cache_mb: 2400
augment:
  layout: crops
  crop:
  - 64
  - 64
  false_alarms: 0.3
  object_share: 0.9
  balance: 1.0
  stack: 1
  scale: 0.6
  zoom_out: 0.2
  flip: 0.5
  brightness: 0.3
  saturation: 0.7
  hue: 0.05
  gamma: 0.5
train:
  batch: 4
  optimizer: muon
  lr: 0.01
  final_lr_fraction: 0.01
  decay: linear
  decay_share: 0.6
  momentum: 0.9
  weight_decay: 0.03046995103562383
  warmup_epochs: 0.5
  warmup_momentum: 0.8
  warmup_bias_lr: 0.0
  average: 0.995
  mixed_on_cpu: true
detect:
  confidence: 0.4
  class_confidence: {}
  nms_iou: 0.5
  vote: true
  max_detections: 1000
  tile: null
loss:
  lam: 1.0
  theta: 0.5
  eta: 1.0
  printed_signs: false
  objectness: 4.0
  box: 0.9542354422543077
  cls: 2.0
  iou_scores: true
  anchors: 1024
  regions: 32
