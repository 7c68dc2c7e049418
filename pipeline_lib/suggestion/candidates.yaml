# How the hypernyms of vocabulary/reference_concepts.yaml are used in suggestions.
# A hypernym in neither of the first two lists, such as dog or tree, is an ordinary candidate.

# Too broad to suggest alone. Each is written only as the parent of other suggestions.
parents_only: >-
  animal, insect, plant, food, fruit, vegetable, dessert, drink, vehicle, furniture, appliance, kitchenware,
  electronics, tool, toy, musical instrument, clothing, footwear, sports equipment, sport, room, landscape

# These only organize the concepts, and are no useful class names.
headings: >-
  worker, body part, pet, farm animal, wild animal, mammal, big cat, primate, rodent, reptile, amphibian,
  invertebrate, sea life, crops, part of a plant, fungus, baked goods, fast food, cooked dish, dairy product, snack,
  seasoning, meal, alcoholic drink, motor vehicle, emergency vehicle, rail vehicle, aircraft, spacecraft,
  public transport, heavy machinery, part of a vehicle, cart, seating, home furnishing, light fixture,
  household fitting, bathroom fixture, toiletries, cleaning supplies, kitchen appliance, cookware, cutlery, tableware,
  container, electrical part, stationery, printed matter, hardware, machine, scientific instrument, medical supplies,
  weapon, artwork, smoking, headwear, eyewear, fashion accessory, luggage, outdoor gear, playground equipment,
  ball game, winter sport, water sport, activity, facial expression, event, accident, place of worship,
  part of a building, structure, street furniture, way, indoors, venue, outdoors, settlement, body of water, ground,
  weather, natural disaster, time of day, season, phenomenon, waste, material, pattern, condition, colour,
  kind of photo, medical image, graphic

# The hyponyms of these are attributes or context. They occur in many images, but rank below the images' subjects.
secondary: >-
  activity, material, pattern, condition, time of day, season, phenomenon, meal, facial expression, venue, settlement,
  kind of photo, sport, part of a building

# The hyponyms of these, such as "something red", are never suggested.
excluded: colour
