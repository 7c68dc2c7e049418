# The English word lists of the noun filter, which replace a part-of-speech tagger.

# Compounds whose component words do not match, whether or not the compound is a class.
compounds: >-
  hot dog, corn dog, chili dog, prairie dog, dog bed, dog food, dog park, dog bowl, cat food, cat bed,
  teddy bear, stuffed bear, toy bear, plush bear, gummy bear, stuffed animal, sea horse, rocking horse,
  sea lion, pit bull, bull dog, bird house, bird feeder, bird's eye, rubber duck, zebra crossing,
  toy car, toy train, toy truck, train car, rail car, subway car, cable car, passenger car, freight car,
  box car, cargo car, car park, motor bike, dirt bike, bike lane, bike path, bus stop, bus station,
  train station, train track, truck bed, flower bed, river bed, bed of, jet ski, water ski, water skis,
  water skiing, water skier, ski lift, ski slope, ski resort, kite surfing, kite surfer, fire hydrant,
  fire truck, fire engine, fire station, fire escape, fire extinguisher, traffic light, traffic signal,
  traffic sign, traffic cone, toilet paper, toilet bowl, toilet brush, microwave oven, toaster oven,
  coffee table, end table, side table, bedside table, night table, pool table, table tennis, table lamp,
  coffee maker, coffee pot, coffee shop, coffee machine, wine bottle, bottle of wine, bottles of wine,
  orange juice, apple juice, apple pie, apple computer, apple laptop, apple keyboard, apple mouse,
  apple logo, carrot cake, banana bread, pizza cutter, donut shop, mouse pad, mickey mouse, tv stand,
  pay phone, phone booth, baseball bat, baseball glove, baseball cap, base ball, ball park, ball game,
  tennis shoe, power plant, tie dye, super bowl, skate bowl, world cup, hand towel, second hand,
  family room, dvd player, record player, cd player, water bottle, water tower, night stand, rock band,
  cake batter, street sign, oven mitt, sun glasses, building block, light house, dog house

# Words that often describe another noun ("an orange cat", "a baby elephant"). They count only in
# the plural or where their noun phrase ends.
modifiers: >-
  orange, remote, baby, adult, male, female, mother, father, passenger, family, couple, cowboy, tourist,
  team, hand, child, kid, driver, teen, traffic, coffee, wine, stone, rose, dinner, breakfast, lunch, coral

# Colours, which also do not match in a list of colours ("orange and white").
colours: red, orange, yellow, green, blue, purple, pink, brown, black, white, grey, gray, gold, silver, tan

# Words that are also verbs. They do not count after `before_verb` or before `before_noun`.
verbs: >-
  train, bear, sink, tie, book, bowl, bat, fly, duck, ram, monitor, plant, water, sign, fish, wave, hand,
  house, rock, fire, ship, park, watch, light, face, cook, drink, ring, dock, rose, microwave, spoon, cup
before_verb: he, she, they, we, i, you, who, to, will, can, cannot, could, would
before_noun: a, an, the, his, her, their, its, my, your, our, him, them, into

# Words before which a noun phrase has ended, besides punctuation and words ending in -ing.
phrase_ends: >-
  and, or, but, of, in, on, at, to, by, for, from, with, without, into, onto, near, next, beside, behind,
  under, over, above, below, inside, outside, around, against, between, atop, while, as, that, who, which,
  is, are, was, were, has, have, had, sits, sit, stands, stand, lies, lays, rests, holds, hold, eats, eat,
  plays, play, looks, look, walks, walk, rides, ride, sleeps, poses, pose, waits, wait, watches, smiles,
  takes, gets, hangs, reaches, cut, sliced, placed, dressed, seated, gathered, slice, slices, half, halves,
  wedge, wedges, peel, tree, trees

negations: no, without

# Plurals with another meaning than their singular.
plural_only: glasses, sunglasses, shorts, jeans, pants, scissors, news, woods, goods, arms, shears, hes, shes
