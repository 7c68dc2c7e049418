# Per table: `set` has the parameters common to all rows, and `rows` those of each row, as for `dvc exp run -S`.
# `columns` maps each method to its baseline: a method, "first row" or null.
# `datasets`, `train` (it needs labelled training images) and `recipe` tell reproduce.py which project to create.

datasets:  # `size` is the papers' image size, and `subset` a file of subsets/
  coco:
    size: 224
    eval: {download: coco-val2014, split: val2014, subset: coco-val2014.txt}
    train: {download: coco-train2014, split: train2014, subset: coco-train2014.txt}
  voc:
    size: 448
    eval: {download: voc2007, split: test, subset_split: trainval, subset: voc2007-trainval.txt}

classes:
  novel: >-
    bicycle, boat, stop sign, bird, backpack, frisbee, snowboard, surfboard, cup, fork, spoon, broccoli, chair,
    keyboard, microwave, vase
  unseen: >-
    airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, cake, couch,
    keyboard, sink, scissors
  seen: >-
    person, bicycle, car, motorcycle, train, truck, boat, bench, bird, horse, sheep, bear, zebra, giraffe,
    backpack, handbag, suitcase, frisbee, skis, kite, surfboard, bottle, fork, spoon, bowl, banana, apple,
    sandwich, orange, broccoli, carrot, pizza, donut, chair, bed, toilet, tv, laptop, mouse, remote, microwave,
    oven, toaster, refrigerator, book, clock, vase, toothbrush

tables:
  zero_shot:  # TAI++ Tables 1 and 5; class concepts Table 1 and Appendix B
    datasets: [coco, voc]
    set:
      methods.learn: [zeroshot, tai_dpt, concept, plain_clip, calip, tai_adapter]
      ensembles.concept_tai_dpt: [concept, tai_dpt]
    rows: {no images: {}}
    columns:
      plain_clip: null
      calip: plain_clip
      zeroshot: null
      concept: zeroshot
      concept_zeroshot: zeroshot
      tai_dpt: zeroshot
      concept_tai_dpt: tai_dpt
      tai_adapter: tai_dpt
      pvp: tai_dpt
      tai_pp: tai_dpt
      tagger: tai_pp

  few_shot:  # TAI++ Figure 3
    datasets: [coco]
    train: true
    set:
      <<: &equal_shares {tagger.shares.tai_pp: 1, tagger.shares.concept: 1}  # as the papers' ensembles have
      methods.adapt: [coop, tip_adapter]
      ensembles.coop_tai_dpt: [coop, tai_dpt]
      ensembles.coop_tai_pp: [coop, tai_pp]
    rows:
      "1": {protocol.shots: 1}
      "2": {protocol.shots: 2}
      "4": {protocol.shots: 4}
      "8": {protocol.shots: 8}
      "16": {protocol.shots: 16}
    columns: {tip_adapter: null, coop: null, coop_tai_dpt: coop, coop_tai_pp: coop_tai_dpt}

  novel_classes:  # TAI++ Table 2; class concepts Table 3. The methods that see no image are the 0-shot figures.
    datasets: [coco]
    train: true
    set:
      <<: *equal_shares
      methods.adapt: [coop, tip_adapter]
      protocol.classes: novel
      ensembles.concept_tai_dpt: [concept, tai_dpt]
    rows: {"1": {protocol.shots: 1}, "5": {protocol.shots: 5}}
    measure_on: {"": [novel]}
    columns:
      zeroshot: null
      concept_zeroshot: zeroshot
      tai_dpt: null
      concept_tai_dpt: tai_dpt
      tai_pp: tai_dpt
      coop: tai_pp
      tip_adapter: tai_pp

  partial_labels:  # TAI++ Table 3; class concepts Table 4
    datasets: [coco]
    train: true
    set:
      <<: *equal_shares
      methods.adapt: [dualcoop, linear_probe]
      ensembles.dualcoop_tai_dpt: [dualcoop, tai_dpt]
      ensembles.dualcoop_tai_pp: [dualcoop, tai_pp]
      ensembles.dualcoop_concept: [dualcoop, concept]
    rows:
      10%: {protocol.known: 0.1}
      20%: {protocol.known: 0.2}
      30%: {protocol.known: 0.3}
      40%: {protocol.known: 0.4}
      50%: {protocol.known: 0.5}
      60%: {protocol.known: 0.6}
      70%: {protocol.known: 0.7}
      80%: {protocol.known: 0.8}
      90%: {protocol.known: 0.9}
      100%: {}
    columns:
      linear_probe: null
      dualcoop: linear_probe
      dualcoop_tai_dpt: dualcoop
      dualcoop_tai_pp: dualcoop
      dualcoop_concept: dualcoop

  unseen_classes:  # class concepts Table 2
    datasets: [coco]
    train: true
    set:
      <<: *equal_shares
      methods.adapt: [dualcoop]
      protocol.classes: seen
      dualcoop.offset_lr: 0
      dualcoop.context.length: 64
      ensembles.dualcoop_concept: [dualcoop, concept]
    rows: {48 seen: {}}
    measure_on: {ZSL: [unseen], GZSL: [seen, unseen]}
    columns: {dualcoop: null, dualcoop_concept: dualcoop}

  tai_pp_ablations:  # TAI++ Tables 4 and 6-9, Figures 5 and 11
    datasets: [coco, voc]
    set: {methods.learn: [zeroshot], ensembles.concept_zeroshot: [zeroshot], tagger.methods: [tai_pp]}
    rows:
      default: {}
      no adapter: {lambda: 1}
      no contrastive loss: {tai_pp.gamma: 0}
      neither: {lambda: 1, tai_pp.gamma: 0}
      CE and CE: {tai_pp.label_loss: cross_entropy}
      RL and RL: {tai_pp.contrastive_loss: ranking}
      CE and RL: {tai_pp.label_loss: cross_entropy, tai_pp.contrastive_loss: ranking}
      context of 8: {tai_pp.context.length: 8}
      lambda 0.8: {lambda: 0.8}
      weights 2 3 1: {tai_pp.gamma: 2, tai_pp.eta: 3}
      no rivalry: {pvp.rivalry: 0, tai_pp.rivalry: 0}
      whole vectors: {pvp.caption_variance: null}
      no stage 1: {pvp.schedule.steps: 0}
      prompts of 96 px: {pvp.size: 96}
      1000 texts: {nouns.limit: 1000}
    columns: {pvp: null, tai_pp: first row}

  concept_ablations:  # class concepts Tables 5-7
    datasets: [coco, voc]
    set: {methods.learn: [zeroshot, concept], methods.train_pvp: [], methods.colearn: [], tagger.methods: [zeroshot]}
    rows:
      default: {}
      no rivalry: {concept.rivalry: 0}
      as published: {concept.centre: false, concept.rivalry: 0}
      no attention: {concept.levels: 0}
      flat attention: {concept.levels: 1}
      1000 texts: {concept.texts: 1000}
      8000 texts: {concept.texts: 8000}
      modulation 40 20: {concept.global_scale: 40, concept.local_scale: 20}
    columns: {zeroshot: null, concept: first row, concept_zeroshot: first row}

  labelled_images:  # what `wordsight init --train` adds to a `fast` tagger
    datasets: [coco]
    train: true
    recipe: fast
    set: {}
    rows:
      "1": {protocol.shots: 1}
      "2": {protocol.shots: 2}
      "5": {protocol.shots: 5}
      "16": {protocol.shots: 16}
      10% of labels: {protocol.known: 0.1}
      all: {}
    columns: {ridge: null, tagger: ridge}

  ingredients:  # of the `fast` recipe, each added to those before
    datasets: [coco, voc]
    recipe: fast
    set: {}
    rows:
      templates: {nouns.limit: 0, ridge.local_weight: 0}
      + regions: {nouns.limit: 0}
      + captions: {}
    columns: {plain_clip: null, ridge: plain_clip}
