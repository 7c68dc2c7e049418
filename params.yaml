# The `paper` recipe on the toy data. docs/parameters.md explains every key.
seed: 0
classes: data/classes.txt
one_of: false  # true: an image shows at most one of the classes
exactly_one: false  # true: every image shows exactly one of the classes
language: null  # the language of the class names, such as de; null is English

# Image sets. Each is {} or {images: {path, split, folder}}, where `folder` is the images' directory.
toy:
  images: {count: 120, seed: 0}
eval:
  images: {path: data/toy, split: null, folder: data/toy}
train: {}
unlabelled: {}
unwatched: []  # image sets whose directory is too large for DVC to track; every run checks their files
store_eval_features: true  # false encodes the images while scoring, and stores no features

# Text
llm:
  backend: local  # or openai, for any compatible endpoint
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  base_url: null
  api_key_env: null  # the environment variable with this endpoint's API key
generate:
  per_class: 30  # 0 loads no LLM
  style: [scene, keywords]  # one or several of scene, keywords (TAI++) and list
  temperature: 0.9
plausibility:
  enabled: true
  threshold: 0.15  # the minimum probability of "Likely" for a caption to be kept
  llm:
    backend: local
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    base_url: null
    api_key_env: null
captions:
  path: data/captions.txt  # your own captions: text, CSV, COCO captions JSON or Localized Narratives JSONL
nouns:
  limit: null  # the maximum number of captions, balanced over classes
  keep_unlabelled: false  # keep captions that name no class
  dictionary: true  # the papers' synonyms for VOC, COCO and NUS-WIDE; false suits any other list

# Encoders
backbone: RN50  # an open_clip name, NAME:WEIGHTS, or a directory
view:
  size: null  # in pixels; null is the backbone's input size
  tiles: 1  # tiles per side; 2 adds the four quadrants

# The methods to learn, by the stage that learns them. Each has a section below.
methods:
  learn: [zeroshot, tai_dpt, concept]  # from text; also plain_clip, ridge, calip, tai_adapter
  train_pvp: [pvp]
  colearn: [tai_pp]
  adapt: []  # from labelled images: coop, tip_adapter, dualcoop, linear_probe
ensembles:
  concept_zeroshot: [concept, zeroshot]
outside_scores: data/outside  # each NAME.csv here is the method outside_NAME

tagger:
  methods: [zeroshot, tai_dpt, pvp, tai_pp, concept]  # the methods that the tagger combines
  shares: {zeroshot: 0.2, tai_pp: 0.5, concept: 1.5}  # relative weights in the tagger and in ensembles; 1 by default
  calibration: {threshold: null, slope: null, common: null}  # null: the default for the backbone and methods
  probe: {global_std: 5, local_std: 4, top_regions: 3}  # the prior for fine-tuning on `train` and answers
  thresholds: {precision: null, recall: null, f1: false, per_class: false}  # as `wordsight calibrate`, on `train`

protocol:  # the subset of the training labels that is used
  shots: null
  known: 1.0
  classes: null

evaluate:
  resamples: 500  # bootstrap resamples for the 95% confidence intervals
  seed: 0

lambda: 0.5  # TAI++ Eq. 4; 1 disables the adapters

plain_clip: {}

zeroshot:
  spatial_scale: 40

ridge:
  penalty: 12
  local_weight: 0.6
  top_regions: 3
  tile_weight: 1.5

tai_dpt:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.01}
  ranking: {scale: 4, margin: 1, centre: true}
  token_scale: 40
  spatial_scale: 20
  rivalry: 0.25  # the fraction of the top class's score that is subtracted from every class
  schedule: {optimizer: adam, steps: 100, epochs: null, batch: 512}

pvp:
  size: 128
  init_std: 0.3
  lr: 0.15
  classes_per_step: 8  # null sends every prompt through the encoder at every step
  relu_sharpness: 8  # the sharpness of the smoothed ReLU gradient; null is the exact gradient
  caption_variance: 0.9  # prompts keep the principal components that explain this fraction; null keeps all
  targets:  # the vectors that the pixels are fitted to; null minimises Eq. 3 through the encoder
    penalty: 10
    lr: 0.001
    schedule: {optimizer: adam, steps: 400, epochs: null, batch: 512}
  noise: 0.04
  local_weight: 0.1
  ranking: {scale: 8, margin: 1, centre: true}
  token_scale: 40
  spatial_scale: 20
  rivalry: 0.25
  schedule: {optimizer: adam, steps: 70, epochs: null, batch: 512, betas: [0.6, 0.9]}  # steps for each prompt

tai_pp:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.015}
  pixel_lr: 0.001
  classes_per_step: 1
  adapter_lr: 0.0003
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
  rivalry: 0.25
  schedule: {optimizer: adam, steps: 80, epochs: null, batch: 512}

concept:
  texts: 40000
  levels: 3  # 1 is one flat softmax, 0 no attention
  global_scale: 80
  local_scale: 40
  spatial_scale: 40
  rivalry: 0.25
  rank: 256  # the number of principal components of the concept bank; RN50's text vectors have 512
  centre: true

calip: {text_scale: 2, visual_scale: 2, beta2: 0.1, beta3: 0.1}

tai_adapter:
  hidden: 256
  noise: 0.04
  lr: 0.001
  schedule: {optimizer: adam, steps: 400, epochs: null, batch: 512}

coop:
  context: {length: 4, init: a photo of a, init_std: 0.02, lr: 0.001}
  offset_lr: 0.0007  # the learning rate of each class's offset vector
  across_images: 1
  ranking: {scale: 10, margin: 1, centre: true}
  spatial_scale: 40  # null uses only the global vector
  schedule: {optimizer: adam, steps: 30, epochs: null, batch: 128}

tip_adapter: {alpha: 15, beta: 4, centre: true, spatial_scale: 40}

dualcoop:
  context: {length: 16, init: a photo of a, init_std: 0.02, lr: 0.001}
  per_class: false  # true gives each class its own contexts, as the paper does for partial labels
  offset_lr: 0.0007  # the learning rate of each prompt's offset vector; 0 for unseen classes
  from_zeroshot: true
  global_weight: 1
  logit_scale: 20
  spatial_scale: 40
  schedule: {optimizer: adam, steps: 30, epochs: null, batch: 256}

linear_probe:
  penalty: 0.05
  lr: 0.1
  schedule: {optimizer: adam, steps: 200, epochs: null, batch: 2048}
