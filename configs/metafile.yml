# Each figure has the Commands that repeat it, or a Source that published it. docs/model_zoo.md says
# how the first three were measured. The others on Aquarium were scored with --max-detections 10000,
# and that on BCCD is of release 0.2. No entry has weights to download.
Collections:
  - Name: retina-plugin
    Metadata:
      Architecture: [Focal Loss, FPN, ResNet]
    Paper:
      Title: Focal Loss for Dense Object Detection
      URL: https://arxiv.org/abs/1708.02002
    README: docs/model_zoo.md

Models:
  - Name: retinanet_dinov2_fpn_focal_one_pass
    In Collection: retina-plugin
    Config: configs/retinanet_dinov2_fpn_focal_one_pass.py
    Metadata:
      Training Data: Aquarium
      Epochs: 14
      Commands:
        - retina train --data aquarium --seed 0 --work-dir default
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 43.2, box AP50: 81.1}

  - Name: retinanet_dinov2_base_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_dinov2_base_fpn_focal.py
    Metadata:
      Training Data: Aquarium
      Epochs: 28
      Commands:
        - retina train accurate --data aquarium --seed 0 --work-dir accurate
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 51.2, box AP50: 85.2}

  - Name: retinanet_efficientnet_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_efficientnet_fpn_focal.py
    Metadata:
      Training Data: Aquarium
      Epochs: 60
      Commands:
        - retina train accurate --data aquarium --seed 0 --work-dir accurate
        - retina train fast --data aquarium --teacher accurate/model.pth --seed 0 --work-dir fast
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 42.0, box AP50: 78.8}

  - Name: retinanet_r18_fpn_focal_photo
    In Collection: retina-plugin
    Config: configs/retinanet_r18_fpn_focal_photo.py
    Metadata:
      Training Data: Aquarium
      Epochs: 40
      Commands:
        - retina train retinanet_r18_fpn_focal_photo --data aquarium --seed 0 --work-dir run
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 38.4, box AP50: 74.7}

  - Name: retinanet_dinov2_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_dinov2_fpn_focal.py
    Metadata:
      Training Data: Aquarium
      Epochs: 14
      Commands:
        - retina train retinanet_dinov2_fpn_focal --data aquarium --seed 0 --work-dir run
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 45.0, box AP50: 80.1}

  - Name: retinanet_dinov2_fpn_focal_plus
    In Collection: retina-plugin
    Config: configs/retinanet_dinov2_fpn_focal_plus.py
    Metadata:
      Training Data: Aquarium
      Epochs: 28
      Commands:
        - retina train retinanet_dinov2_fpn_focal --data aquarium --seed 3 --work-dir default
        - retina train retinanet_dinov2_fpn_focal_plus --data aquarium --seed 1 --work-dir run
          --load-from default/model.pth
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 48.1, box AP50: 83.8}

  - Name: retinanet_dinov2_fpn_focal_lite
    In Collection: retina-plugin
    Config: configs/retinanet_dinov2_fpn_focal_lite.py
    Metadata:
      Training Data: Aquarium
      Epochs: 20
      Commands:
        - retina train retinanet_dinov2_fpn_focal_lite --data aquarium --seed 0 --work-dir run
          --cfg-options auto_views=False model.bbox_head.voting=False
    Results:
      - Task: Object Detection
        Dataset: Aquarium
        Metrics: {box AP: 39.7, box AP50: 77.2}

  - Name: retinanet_r18_fpn_focal_small
    In Collection: retina-plugin
    Config: configs/retinanet_r18_fpn_focal_small.py
    Metadata:
      Training Data: BCCD
      Epochs: 8
      Commands:
        - retina train retinanet_r18_fpn_focal_small --data BCCD --work-dir run
          --cfg-options randomness.seed=0
        - retina test retinanet_r18_fpn_focal_small run/model.pth --data BCCD --split test
    Results:
      - Task: Object Detection
        Dataset: BCCD
        Metrics: {box AP: 55.3, box AP50: 91.1}

  - Name: retinanet_r50_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_r50_fpn_focal.py
    Metadata:
      Training Data: COCO
      Source: Published by MMDetection for its resnet_strikes_back RetinaNet
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: {box AP: 39.0}

  - Name: retinanet_r18_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_r18_fpn_focal.py
    Metadata:
      Training Data: COCO
      Source: Published by MMDetection, with SGD and other ImageNet weights
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: {box AP: 31.7}

  - Name: retinanet_r101_fpn_focal
    In Collection: retina-plugin
    Config: configs/retinanet_r101_fpn_focal.py
    Metadata:
      Training Data: COCO
      Source: Published by MMDetection, with SGD and other ImageNet weights
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: {box AP: 38.5}

  - Name: retinanet_r50_fpn_paper
    In Collection: retina-plugin
    Config: configs/paper/retinanet_r50_fpn_paper.py
    Metadata:
      Training Data: COCO
      Source: Published by Lin et al., 2017, table 1b
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: {box AP: 34.0}

  - Name: retinanet_r101_fpn_paper
    In Collection: retina-plugin
    Config: configs/paper/retinanet_r101_fpn_paper.py
    Metadata:
      Training Data: COCO
      Source: Published by Lin et al., 2017, table 1e
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: {box AP: 36.0}
