# The `paper` recipe on the toy data. docs/parameters.md explains every key.
code: "/opt/wordsight" # the folder that holds pipeline_lib and stages
seed: 0
classes: "data/classes.txt"

# Images. Each set is {} or {images: {path, split, folder}}, where `folder` holds the pictures.
toy: {}
eval: {}
train: {}
unlabelled: {}
store_eval_features: true  # false encodes while scoring, and needs no disk

# Text
llm:
  backend: local  # or openai, for any compatible endpoint
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  base_url: null
  api_key_env: null  # the environment variable that holds this endpoint's key
generate:
  per_class: 25  # 0 loads no LLM
  style: scene     # keywords (TAI++), list (many sentences a request) or scene
  temperature: 0.9
plausibility:
  enabled: false
  threshold: 0.15  # the least probability of "Likely" that is kept
  llm:
    backend: local
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    base_url: null
    api_key_env: null
captions:
  path: "data/captions.txt" # your own: text, CSV, COCO captions JSON or Localized Narratives JSONL
nouns:
  limit: 4000  # at most this many captions, balanced over classes
  keep_unlabelled: true   # keep captions that name no class, as negatives
  background: true   # add sentences about everyday things, as negatives

# Encoders
backbone: ViT-B-16-SigLIP2 # an open_clip name, NAME:WEIGHTS, or a folder
view:
  size: null  # in pixels; null is the backbone's own
  tiles: 1  # a side; 2 adds four overlapping crops

# The methods to learn, by the stage that learns them. Each has a section below.
methods:
  learn: [plain_clip, ridge]           # from text; also plain_clip, ridge, calip, tai_adapter
  train_pvp: []
  colearn: []
  adapt: []  # from labelled images: coop, tip_adapter, dualcoop
ensembles: {}
outside_scores: data/outside  # each NAME.csv here is the method outside_NAME

tagger:
  methods: [ridge]                                    # fused
  shares: {}                         # in the tagger and in ensembles; others have 1
  calibration: {threshold: 1.25, slope: 4.5, common: 0}
  probe: {global_freedom: 3, local_freedom: 4, top_regions: 3}  # used if `train` is given

protocol:  # which of the training labels are used
  shots: null
  known: 1.0
  classes: null

evaluate:
  resamples: 500  # of the images, for the 95% intervals
  seed: 0

lambda: 0.5  # TAI++ Eq. 4; 1 switches the adapters off

plain_clip: {}

zeroshot:
  spatial_scale: 40

ridge:
  penalty: 10
  local_weight: 0.6
  top_regions: 3

tai_dpt:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.01}
  ranking: {scale: 4, margin: 1, centre: true}
  token_scale: 40
  spatial_scale: 20
  schedule: {optimizer: adam, steps: 100, epochs: null, batch: 512}

pvp:
  size: 224
  init_std: 0.02
  lr: 0.05
  classes_per_step: 4  # null sends every prompt through the encoder at every step
  noise: 0.0
  local_weight: 0.1
  ranking: {scale: 4, margin: 1, centre: true}
  token_scale: 40
  spatial_scale: 20
  schedule: {optimizer: adam, steps: 30, epochs: null, batch: 512}  # steps for each prompt

tai_pp:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.01}
  pixel_lr: 0.001
  classes_per_step: 1
  adapter_lr: 0.001
  adapter_dropout: 0.1
  noise: 0.0
  tau: 0.02
  gamma: 1.0
  eta: 1.0
  nu: 1.0
  contrastive_loss: cross_entropy
  label_loss: ranking
  ranking: {scale: 4, margin: 1, centre: true}
  token_scale: 40
  spatial_scale: 20
  schedule: {optimizer: adam, steps: 100, epochs: null, batch: 1024}

concept:
  texts: 40000
  levels: 3  # 1 is one flat softmax, 0 no attention
  global_scale: 80
  local_scale: 40
  spatial_scale: 40
  rank: 512  # all that RN50's text vectors have
  centre: true

calip: {text_scale: 2, visual_scale: 2, beta2: 0.1, beta3: 0.1}

tai_adapter:
  hidden: 256
  noise: 0.04
  lr: 0.001
  schedule: {optimizer: adam, steps: 400, epochs: null, batch: 512}

coop:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.002}
  ranking: {scale: 20, margin: 1, centre: true}
  schedule: {optimizer: adam, steps: 50, epochs: null, batch: 512}

tip_adapter: {alpha: 1.0, beta: 5.5}

dualcoop:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.002}
  per_class: true  # false for unseen classes
  logit_scale: 20
  spatial_scale: 20
  schedule: {optimizer: adam, steps: 40, epochs: null, batch: 256}
