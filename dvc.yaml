# A stage depends on data/code/NAME, the hash of all the code that it imports, instead of on source files.
# data/signatures/NAME is the signature of another input that DVC cannot track, such as the precision or an `ids` file.
# A `foreach` over an empty list or mapping creates no stage, which makes methods and image sets optional.
stages:
  fingerprint:
    cmd: python -m stages.fingerprint data/code
    always_changed: true  # DVC cannot track an installed package, the environment or the hardware
    outs: [data/code, data/signatures]

  make_toy:
    foreach: ${toy}
    do:
      cmd: python -m stages.make_toy
      params: [toy]
      deps: [data/code/make_toy]
      outs: [data/toy]

  read_classes:
    cmd: python -m stages.read_classes --out data/inputs/classes.json
    params: [classes, one_of, exactly_one, language]
    deps: [data/code/read_classes, "${classes}"]
    outs: [data/inputs/classes.json]

  stamp_images:
    foreach: ${unwatched}
    do:
      cmd: python -m stages.stamp_images ${item} data/stamps/${item}
      params: [unwatched]
      always_changed: true
      outs: ["data/stamps/${item}"]

  list_eval:
    foreach: ${eval}
    do:
      cmd: python -m stages.list_images eval data/inputs/eval_images.parquet --labels data/eval/labels.parquet
      params: [eval]
      deps:
        - data/code/list_images
        - data/signatures/eval_images
        - data/inputs/classes.json
        - ${item.path}
        - ${item.folder}
      outs: [data/inputs/eval_images.parquet, data/eval/labels.parquet]
      metrics: [metrics/eval_images.json: {cache: false}]

  list_train:
    foreach: ${train}
    do:
      cmd: >-
        python -m stages.list_images train data/features/train_images.parquet
        --labels data/features/train_labels.parquet
      params: [train, eval]
      deps: [data/code/list_images, data/signatures/train_images, data/inputs, "${item.path}", "${item.folder}"]
      outs: [data/features/train_images.parquet, data/features/train_labels.parquet]
      metrics: [metrics/train_images.json: {cache: false}]

  list_unlabelled:
    foreach: ${unlabelled}
    do:
      cmd: python -m stages.list_images unlabelled data/features/unlabelled_images.parquet
      params: [unlabelled, eval]
      deps: [data/code/list_images, data/signatures/unlabelled_images, data/inputs, "${item.path}", "${item.folder}"]
      outs: [data/features/unlabelled_images.parquet]
      metrics: [metrics/unlabelled_images.json: {cache: false}]

  generate:
    cmd: python -m stages.generate --out data/captions/generated.parquet
    params: [seed, llm, generate, nouns]
    deps: [data/code/generate, data/signatures/llm, data/inputs/classes.json]
    outs: [data/captions/generated.parquet]
    metrics: [metrics/generate.json: {cache: false}]

  plausibility:
    cmd: python -m stages.plausibility --out data/captions/judged.parquet
    params: [plausibility]
    deps: [data/code/plausibility, data/signatures/judge, data/captions/generated.parquet]
    outs: [data/captions/judged.parquet]

  nouns:
    cmd: python -m stages.nouns --out data/captions/labelled.parquet --rejected data/captions/rejected.parquet
    params: [seed, nouns, captions, backbone]
    deps: [data/code/nouns, data/signatures/text_encoder, data/inputs, data/captions/judged.parquet, "${captions.path}"]
    outs: [data/captions/labelled.parquet, data/captions/rejected.parquet]
    metrics: [metrics/captions.json: {cache: false}]

  encode_texts:
    cmd: python -m stages.encode_texts data/captions/labelled.parquet data/features/texts
    params: [backbone]
    deps: [data/code/encode_texts, data/signatures/text_encoder, data/captions/labelled.parquet]
    outs: [data/features/texts]

  encode_eval:
    foreach: ${eval}
    do:
      cmd: python -m stages.encode_images data/inputs/eval_images.parquet data/eval/features --evaluation
      params: [backbone, view, store_eval_features]
      deps: [data/code/encode_images, data/signatures/image_encoder, data/inputs/eval_images.parquet]
      outs: [data/eval/features]

  encode_train:
    foreach: ${train}
    do:
      cmd: python -m stages.encode_images data/features/train_images.parquet data/features/train
      params: [backbone, view]
      deps: [data/code/encode_images, data/signatures/image_encoder, data/features/train_images.parquet]
      outs: [data/features/train]

  encode_unlabelled:
    foreach: ${unlabelled}
    do:
      cmd: python -m stages.encode_images data/features/unlabelled_images.parquet data/features/unlabelled
      params: [backbone, view]
      deps: [data/code/encode_images, data/signatures/image_encoder, data/features/unlabelled_images.parquet]
      outs: [data/features/unlabelled]

  learn:
    foreach: ${methods.learn}
    do: &from_text
      cmd: python -m stages.learn ${item} models/methods/${item}
      params: [seed, backbone, "${item}"]
      deps: ["data/code/${item}", data/signatures/text_encoder, data/inputs/classes.json, data/features/texts]
      outs: ["models/methods/${item}"]

  train_pvp:
    foreach: ${methods.train_pvp}
    do: *from_text

  colearn:
    foreach: ${methods.colearn}
    do:
      cmd: python -m stages.learn ${item} models/methods/${item} --start models/methods/pvp
      params: [seed, backbone, lambda, "${item}"]
      deps:
        - data/code/${item}
        - data/signatures/text_encoder
        - data/inputs/classes.json
        - data/features/texts
        - models/methods/pvp
      outs: ["models/methods/${item}"]

  adapt:
    foreach: ${methods.adapt}
    do:
      cmd: >-
        python -m stages.learn ${item} models/methods/${item}
        --images data/features/train --labels data/features/train_labels.parquet
      params: [seed, backbone, protocol, "${item}"]
      deps:
        - data/code/${item}
        - data/signatures/text_encoder
        - data/inputs/classes.json
        - data/features/texts
        - data/features/train
        - data/features/train_labels.parquet
      outs: ["models/methods/${item}"]

  export:
    cmd: python -m stages.export models/tagger
    params: [seed, backbone, view, methods, tagger, eval, train, unlabelled, protocol]
    deps:
      - data/code/export
      - data/signatures/project_id
      - data/signatures/answered_images
      - data/signatures/image_encoder
      - data/signatures/text_encoder
      - data/inputs
      - data/answers.csv
      - data/features
      - models/methods
    outs: [models/tagger, models/weights.json]
    metrics: [metrics/precision.json: {cache: false}]

  score:
    foreach: ${eval}
    do:
      cmd: python -m stages.score data/eval/scores
      params: [methods, ensembles, outside_scores]
      deps:
        - data/code/score
        - data/signatures/image_encoder
        - data/inputs
        - data/eval/features
        - models/methods
        - models/tagger
        - models/weights.json
        - ${outside_scores}
      outs: [data/eval/scores]

  evaluate:
    foreach: ${eval}
    do:
      cmd: python -m stages.evaluate
      params: [evaluate]
      deps:
        - data/code/evaluate
        - data/eval/scores
        - data/eval/labels.parquet
        - data/inputs/classes.json
        - data/inputs/eval_images.parquet
        - metrics/captions.json
        - metrics/eval_images.json
        - models/methods
        - models/tagger
      metrics: [metrics/summary.json: {cache: false}]
      # The report contains thumbnails, so it must stay out of DVC's cache. `persist` disables the run cache.
      outs: [metrics/plots: {cache: false}, metrics/report.html: {cache: false, persist: true}]

plots:
  - mAP by method: {template: metrics/plots/dots.json, x: method, y: {metrics/plots/methods.csv: map}}
  - AP by class: {template: metrics/plots/dots.json, x: class, y: {metrics/plots/per_class_ap.csv: ap}}
  - Training loss: {template: metrics/plots/curves.json, x: step, y: {metrics/plots/losses.csv: loss}}
