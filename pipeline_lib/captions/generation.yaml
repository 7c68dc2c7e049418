# Per style: the maximum number of classes in a request, the number of sentences requested, and the prompt.
# The few-shot examples avoid the classes of common datasets, because a small model copies their words.
# Every value is part of the cache key, so an edit sends all requests of that style again.

keywords:  # TAI++, Section 3.3
  classes: 3
  sentences: 1
  task:
    system: You write photo captions. Answer with one sentence that uses every keyword.
    question: >-
      Make a sentence to describe a photo. Requirements: Each sentence should be less than 15 words
      and include keywords: {}.
    examples:
      - ["ladder, goat", A goat stands next to a ladder in a muddy yard.]
      - ["kettle", Steam rises from a copper kettle on the stove.]
      - ["violin, lamp, basket", A violin lies between a lamp and a basket.]
    max_tokens: 32

list:  # many sentences per request, as in the class-concept paper's Appendix A
  classes: 3
  sentences: 5
  task:
    system: >-
      You write captions for ordinary photographs. Given some subjects, write five short numbered
      captions, each of a different real scene. Name at least one of the subjects in every caption,
      and say only what a camera would see.
    question: "Five captions about: {}"
    examples:
      - - ladder, goat
        - |-
          1. A goat stands next to a ladder in a muddy yard.
          2. A painter climbs a ladder outside a shop.
          3. Two goats graze on a steep hillside.
          4. An old wooden ladder leans against a barn.
          5. Children feed a goat through a wire fence.
    max_tokens: 110

scene:  # one class, with what usually surrounds it
  classes: 1
  sentences: 1
  task:
    system: >-
      You write captions for everyday photographs. Given a subject, write one short, plain sentence
      about a realistic photo of it. Name the subject, and the things or people usually seen around it.
    question: "Photo with: {}"
    examples:
      - [kettle, A steel kettle on a stove next to two mugs and a jar.]
      - [goat, Two children feed a goat through a wire fence.]
      - [crane (the building machine), Workers and trucks under a tall crane at a building site.]
      - [fog, Cyclists cross an old stone bridge in thick fog.]
      - [pillow, "A small bedroom with a lamp, a rug and pillows on the floor."]
    max_tokens: 32
