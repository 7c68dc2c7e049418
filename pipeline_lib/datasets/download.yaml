# Per dataset: its root directory after extraction, and its archives with their MD5 checksums.
# The COCO host has no certificate in its own name, so its URLs are plain HTTP.
voc2007:
  root: VOCdevkit/VOC2007
  archives:
    https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar: c52e279531787c972589f7e41ab4ae64
    https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar: b6e924de25625d8de591ea690078ad9f
voc2012:
  root: VOCdevkit/VOC2012
  archives:
    https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar: 6cd6e144f989b92b3379bac3b3de84fd
coco-val2014:
  root: .
  archives:
    http://images.cocodataset.org/annotations/annotations_trainval2014.zip: 0a379cfc70b0e71301e0f377548639bd
    http://images.cocodataset.org/zips/val2014.zip: a3d79f5ed8d289b7a7554ce06a5782b3
coco-train2014:
  root: .
  archives:
    http://images.cocodataset.org/annotations/annotations_trainval2014.zip: 0a379cfc70b0e71301e0f377548639bd
    http://images.cocodataset.org/zips/train2014.zip: 0da8c0bd3d6becc4dcb32757491aca88
coco-val2017:
  root: .
  archives:
    http://images.cocodataset.org/annotations/annotations_trainval2017.zip: f4bbac642086de4f52a3fdda2de5fa2c
    http://images.cocodataset.org/zips/val2017.zip: 442b8da7639aecaf257c1dceb8ba8c80
coco-train2017:
  root: .
  archives:
    http://images.cocodataset.org/annotations/annotations_trainval2017.zip: f4bbac642086de4f52a3fdda2de5fa2c
    http://images.cocodataset.org/zips/train2017.zip: cced6f7f71b7629ddf16f17bbcfab6b2
coco-annotations:  # of the 2014 images, with their captions
  root: .
  archives:
    http://images.cocodataset.org/annotations/annotations_trainval2014.zip: 0a379cfc70b0e71301e0f377548639bd
