# The categories of the reference concepts, each given by the hypernyms in vocabulary/reference_concepts.yaml.
# Only classes of one category can exclude each other: a horse is not a cow, but it can be part of horse riding.
# A concept below several categories belongs to the first. All other concepts form one more category.
person: [person]
part: [body part, part of a vehicle, part of a building]
animal: [animal, pet, farm animal, wild animal, invertebrate]
plant: [plant, fungus, part of a plant, fruit, vegetable]
food: [food, seasoning, drink]
vehicle: [vehicle, spacecraft, public transport, heavy machinery, cart]
activity: [sport, activity, event, accident, facial expression, meal, natural disaster]
place: [indoors, venue, settlement, outer space]
building: [building, structure]
background: [landscape, body of water, ground, way, outdoors, phenomenon]
weather: [sky, weather, time of day, season]
material: [material, waste]
colour: [colour]
attribute: [pattern, condition]
style: [kind of photo, medical image, graphic, text]
apparel: [clothing, footwear, headwear, eyewear, jewellery, fashion accessory, bag, luggage]
