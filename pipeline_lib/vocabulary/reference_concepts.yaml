# Reference concepts: a broad list of what images show. Every class is trained and calibrated against them.
# Each key is a hypernym, followed by some of its hyponyms. A hyponym may itself be a key.
# An ambiguous word appears as longer, unambiguous names, such as fruit bat and baseball bat.
# Users' classes are matched to these concepts by the similarity of their text embeddings, not by spelling.

person: man, woman, child, baby, teenager, elderly person, crowd, family, couple, worker, athlete, pedestrian
child: boy, girl, toddler, schoolchildren
worker: >-
  chef, doctor, nurse, police officer, firefighter, soldier, farmer, fisherman, construction worker, mechanic,
  teacher, waiter, scientist, businessman, street vendor, priest, pilot, musician, clown
body part: hand, face, eye, mouth, ear, hair, beard, foot, leg, arm, skin, teeth, fingernail

animal: mammal, bird, reptile, amphibian, fish, insect, sea life
pet: dog, cat, rabbit, hamster, guinea pig, parrot, goldfish
farm animal: cow, sheep, goat, pig, horse, donkey, chicken, llama
wild animal: >-
  elephant, giraffe, zebra, bear, big cat, monkey, deer, fox, wolf, squirrel, antelope, rhinoceros, hippopotamus,
  kangaroo, bison, wild boar, bird, reptile
mammal: >-
  dog, cat, cow, sheep, goat, pig, horse, donkey, camel, rabbit, rodent, primate, big cat, bear, elephant, giraffe,
  zebra, deer, antelope, fox, wolf, rhinoceros, hippopotamus, kangaroo, koala, panda, hedgehog, raccoon, otter, badger,
  bison, moose, meerkat, sloth, fruit bat, whale, seal
dog: puppy, labrador retriever, german shepherd, poodle, husky, dachshund, collie, greyhound, dalmatian
cat: kitten, tabby cat, black cat, ginger cat
cow: calf, bull, herd of cattle
horse: pony, foal
sheep: lamb, flock of sheep
bear: brown bear, polar bear
big cat: lion, tiger, leopard, cheetah, lynx
primate: monkey, gorilla, chimpanzee, orangutan, lemur
rodent: rat, field mouse, hamster, squirrel, beaver, guinea pig
bird: >-
  sparrow, pigeon, crow, seagull, duck, goose, swan, eagle, hawk, owl, parrot, penguin, flamingo, heron, pelican, peacock,
  hummingbird, woodpecker, ostrich, chicken, turkey, songbird, kingfisher, vulture, sandhill crane
reptile: snake, lizard, turtle, crocodile, chameleon, iguana
amphibian: frog, toad, salamander
fish: goldfish, shark, trout, salmon, clownfish, eel, stingray, school of fish
insect: butterfly, moth, bee, wasp, beetle, ladybird, ant, housefly, mosquito, dragonfly, grasshopper, caterpillar
invertebrate: insect, spider, scorpion, snail, slug, worm, crab, jellyfish
sea life: fish, whale, dolphin, seal, jellyfish, octopus, crab, lobster, starfish, coral, sea urchin, seahorse, seashell

plant: tree, bush, flower, grass, houseplant, cactus, fern, moss, ivy, bamboo, reeds, weeds, seaweed, seedling, crops
tree: oak tree, pine tree, palm tree, birch tree, willow tree, fruit tree, bare tree, tree in blossom, christmas tree
flower: rose, tulip, sunflower, daisy, lily, orchid, poppy, dandelion, lavender, water lily, wildflowers, bouquet
houseplant: potted plant, succulent, bonsai
crops: wheat field, cornfield, rice paddy, vineyard, orchard
part of a plant: leaf, branch, tree trunk, bark, roots, seeds, pine cone, acorn, thorns, fallen leaves, log, hay
fungus: mushroom, toadstool, mould, lichen

food: fruit, vegetable, meat, seafood, dessert, baked goods, fast food, cooked dish, dairy product, snack, egg, nuts
fruit: >-
  apple, banana, orange fruit, lemon, pear, grapes, strawberry, raspberry, blueberries, cherries, pineapple, watermelon,
  peach, plum, mango, kiwi fruit, pomegranate, coconut, avocado
vegetable: >-
  carrot, broccoli, lettuce, tomato, cucumber, onion, garlic, potato, bell pepper, chilli pepper, cabbage, cauliflower,
  corn on the cob, beans, peas, pumpkin, aubergine, asparagus, spinach, radish
meat: steak, sausage, bacon, ham, roast chicken, meatballs, ribs, kebab, raw meat
seafood: shrimp, oysters, mussels, sushi, grilled fish, fish and chips
dessert: cake, cupcake, donut, cookie, pie, ice cream, chocolate, pudding, pancakes, waffle, cheesecake
baked goods: bread, baguette, croissant, bagel, muffin, pretzel, toast, cake, donut, cookie, pie
fast food: hamburger, pizza, hot dog, french fries, sandwich, taco, burrito, fried chicken
cooked dish: pasta, noodles, rice, soup, salad, curry, stew, stir fry, dumplings, omelette, lasagne, porridge
dairy product: cheese, milk, butter, yoghurt
snack: popcorn, crisps, candy, crackers, breakfast cereal
seasoning: sauce, spices, herbs, salt shaker, honey, jam, flour, olive oil
meal: breakfast, dinner, picnic, barbecue, buffet
drink: alcoholic drink, coffee, tea, juice, glass of water, soda, smoothie, milk
alcoholic drink: beer, glass of wine, wine bottle, cocktail, whisky, champagne

vehicle: motor vehicle, bicycle, rail vehicle, boat, aircraft, horse-drawn carriage, kick scooter, snowmobile
motor vehicle: >-
  car, truck, bus, van, taxi, motorcycle, moped, tractor, camper van, pickup truck, emergency vehicle, quad bike, golf cart
car: sedan, sports car, suv, vintage car, convertible, racing car, hatchback
emergency vehicle: ambulance, fire engine, police car
rail vehicle: train, tram, subway train
train: steam locomotive, freight train, high-speed train
boat: sailboat, motorboat, rowing boat, canoe, kayak, fishing boat, yacht, ship, ferry, jet ski
ship: cargo ship, cruise ship, warship
aircraft: airplane, helicopter, hot air balloon, glider, drone
airplane: airliner, fighter jet, propeller plane
spacecraft: rocket, satellite, space shuttle
public transport: bus, train, tram, subway train, ferry, cable car
heavy machinery: excavator, bulldozer, construction crane, forklift, dump truck, combine harvester, tractor
part of a vehicle: wheel, tyre, engine, licence plate, headlight, steering wheel, dashboard, windscreen, propeller, sail
cart: stroller, wheelchair, shopping trolley, wheelbarrow, trailer

furniture: seating, table, bed, desk, shelf, cabinet, dresser, wardrobe, nightstand, crib, bookcase
seating: chair, couch, bench, stool, armchair, office chair, deckchair
table: dining table, coffee table, picnic table
home furnishing: >-
  pillow, blanket, curtain, blinds, rug, mirror, candle, picture frame, clock, vase, tablecloth, mattress, hammock,
  wallpaper, figurine
light fixture: lamp, chandelier, ceiling light, lantern, street lamp, light bulb, fairy lights
household fitting: >-
  fireplace, radiator, electric fan, air conditioner, light switch, power socket, countertop, drawer, door handle, padlock,
  smoke detector, fire extinguisher
bathroom fixture: toilet, sink, bathtub, shower, faucet, urinal
toiletries: toothbrush, toothpaste, soap, shampoo bottle, razor, comb, towel, toilet paper, hair dryer, cosmetics
cosmetics: lipstick, perfume, nail polish
cleaning supplies: broom, mop, bucket, sponge, spray bottle, laundry basket, ironing board
appliance: kitchen appliance, washing machine, vacuum cleaner, clothes iron, sewing machine
kitchen appliance: refrigerator, oven, stove, microwave, toaster, dishwasher, blender, kettle, coffee machine
kitchenware: cookware, cutlery, tableware
cookware: frying pan, cooking pot, baking tray, spatula, cutting board, whisk, ladle, grater, rolling pin
cutlery: fork, knife, spoon, chopsticks
tableware: plate, bowl, cup, mug, drinking glass, wine glass, teapot, jug, tray, napkin
container: >-
  bottle, jar, tin can, cardboard box, basket, barrel, crate, plastic bag, trash can, gift box, shipping container,
  water tank

electronics: >-
  television, computer, computer monitor, computer keyboard, computer mouse, phone, remote control, camera, loudspeaker,
  headphones, microphone, printer, game console, game controller, radio, projector, smartwatch, calculator
computer: laptop, desktop computer, tablet computer, server rack
phone: mobile phone, landline telephone
electrical part: cable, plug, battery, circuit board, microchip, antenna, control panel, solar panel
stationery: pen, pencil, notepad, scissors, stapler, ruler, envelope, sticky notes, crayons, sheet of paper, ring binder
printed matter: book, newspaper, magazine, poster, map, calendar, postcard, menu, ticket, postage stamp, playing cards
money: coins, banknotes, credit card
tool: >-
  hammer, screwdriver, wrench, pliers, hand saw, power drill, chainsaw, shovel, axe, rake, paintbrush, tape measure, ladder,
  lawn mower, watering can, garden hose, flashlight
hardware: screws, nails, nuts and bolts, gears, rope, chain, wire, hinge, key, pipe, valve, pallet
machine: industrial machine, robot, conveyor belt, generator, vending machine, cash machine, fuel pump, wind turbine
scientific instrument: microscope, telescope, binoculars, thermometer, compass, weighing scale, gauge, test tubes, globe
medical supplies: pills, syringe, bandage, stethoscope, face mask, crutches, hospital bed
weapon: handgun, rifle, sword, dagger, cannon, bow and arrow, military tank
toy: teddy bear, doll, toy car, toy blocks, action figure, balloon, kite, jigsaw puzzle, board game, dice, rubber duck
musical instrument: guitar, piano, drum, violin, cello, trumpet, saxophone, flute, accordion, harp, musical keyboard
artwork: painting, sculpture, drawing, mural, statue, graffiti, mosaic, stained glass, pottery, tattoo, embroidery
smoking: cigarette, ashtray, lighter

clothing: >-
  shirt, t-shirt, jacket, coat, dress, trousers, jeans, shorts, sweater, hoodie, skirt, suit, uniform, swimsuit, pyjamas,
  apron, costume, wedding dress, high-visibility vest, socks, traditional dress
footwear: shoe, boot, sandal, sneaker, high heels, slippers
headwear: hat, cap, helmet, headscarf, hard hat, crown
eyewear: glasses, sunglasses, goggles
jewellery: necklace, earring, bracelet, finger ring, gemstone
fashion accessory: handbag, backpack, necktie, scarf, belt, glove, hat, sunglasses, wristwatch, umbrella, wallet
bag: handbag, backpack, shopping bag, duffel bag, briefcase
luggage: suitcase, duffel bag, backpack

sports equipment: >-
  ball, baseball bat, baseball glove, tennis racket, golf club, hockey stick, frisbee, skateboard, surfboard, snowboard,
  skis, ice skates, dumbbell, goal net, basketball hoop
ball: soccer ball, basketball, tennis ball, baseball, golf ball
outdoor gear: tent, sleeping bag, fishing rod, paddle, life jacket, parachute, saddle, sled, parasol, campfire
playground equipment: swing, playground slide, trampoline, sandpit
sport: >-
  ball game, winter sport, water sport, skateboarding, cycling race, running race, boxing match, martial arts, gymnastics,
  rock climbing, horse riding, motor racing, archery, weightlifting
ball game: soccer game, tennis match, baseball game, basketball game, rugby match, volleyball game, golf, cricket, bowling
winter sport: skiing, snowboarding, ice skating, ice hockey
water sport: surfing, swimming, kayaking, water skiing, kitesurfing, sailing, scuba diving, rowing
activity: >-
  walking, running, jumping, sitting, standing, sleeping, eating, drinking, cooking, reading, writing, talking on the phone,
  working at a computer, playing, dancing, singing, playing music, shopping, driving, riding a bicycle, hiking, camping,
  fishing, gardening, cleaning, repairing, taking a photo, doing yoga, exercising, hugging, kissing, shaking hands, waving,
  clapping, waiting in line, sunbathing, walking a dog, watching television
facial expression: smiling, laughing, crying, angry face, surprised face
event: >-
  wedding, birthday party, concert, festival, parade, protest, meeting, lecture, graduation, funeral, exhibition, christmas,
  halloween, carnival, fireworks, theatre performance, religious ceremony, fashion show
accident: car crash, house fire, explosion, collapsed building, injury

building: >-
  house, apartment block, skyscraper, office building, place of worship, castle, palace, tower, barn, shed, factory,
  warehouse, school building, lighthouse, windmill, greenhouse, garage, shop front, hut, ruins
house: cottage, villa, log cabin, terraced houses, suburban house
place of worship: church, cathedral, mosque, temple
part of a building: >-
  roof, chimney, wall, window, door, staircase, balcony, column, arch, dome, floor, ceiling, porch, facade, scaffolding,
  elevator, escalator, awning
structure: >-
  bridge, tunnel, dam, pier, monument, fountain, water tower, silo, pylon, pyramid, ferris wheel, roller coaster, gravestone,
  fence, gate, railing, pole, power lines, flag, cage
street furniture: >-
  traffic light, road sign, billboard, traffic cone, fire hydrant, parking meter, mailbox, bus stop, bollard, manhole cover,
  phone booth, guard rail, street lamp
road sign: stop sign, street sign, speed limit sign, warning sign
road: highway, city street, country road, dirt road, alley, intersection, roundabout
way: road, sidewalk, footpath, zebra crossing, railway track, runway, driveway, boardwalk
indoors: room, restaurant, cafe, bar, shop, supermarket, library, museum, gym, workshop, hospital, hotel lobby, hallway
room: >-
  kitchen, bathroom, bedroom, living room, dining room, office, classroom, laboratory, attic, basement, conference room,
  waiting room
venue: >-
  stadium, stage, cinema, shopping mall, market, bakery, railway station, airport, petrol station, amusement park, zoo,
  aquarium, nightclub, sports field, tennis court, golf course, swimming pool, ski slope, race track,
  boxing ring
outdoors: landscape, city street, park, garden, sports field, backyard, playground, town square, parking lot
settlement: city, skyline, village, suburb, old town, slum, industrial area, harbour, farm, cemetery, construction site
landscape: >-
  mountain, hill, valley, canyon, cliff, forest, jungle, meadow, farmland, desert, sand dunes, savanna, beach, coast, island,
  glacier, volcano, swamp, cave, lake, river, countryside, quarry
body of water: sea, lake, river, pond, stream, canal, waterfall, bay
ground: soil, mud, sand, gravel, rock, pebbles, lawn, asphalt, cobblestones, puddle, snow, ice, footprints
sky: blue sky, clouds, overcast sky, night sky, sunset, rainbow, aurora, sun, moon, stars, contrail
weather: rain, snowfall, fog, storm, lightning, frost, sunny day, wind, tornado, hail
natural disaster: flood, wildfire, earthquake damage, drought, avalanche
time of day: dawn, midday, dusk, night
season: spring, summer, autumn, winter
outer space: planet, galaxy, nebula, astronaut, earth from space
phenomenon: fire, smoke, steam, water, waves, splash, water drops, bubbles, shadow, reflection, sparks, beam of light, dust
waste: litter, rubbish heap, scrap metal, rubble

material: >-
  wood, metal, glass, plastic, paper, fabric, leather, wool, fur, feathers, stone, marble, concrete, brick, tiles, rubber,
  cardboard, wicker, crystal
pattern: stripes, polka dots, checks, grid, spiral, zigzag, floral pattern, camouflage, geometric shapes
condition: >-
  crack, rust, scratch, dent, stain, hole, peeling paint, broken object, something wet, something dirty, something burnt,
  messy room, empty room, abandoned place
colour: >-
  something red, something orange, something yellow, something green, something blue, something purple, something pink,
  something brown, something black, something white, something grey, something golden
kind of photo: >-
  portrait, selfie, group photo, close-up, macro shot, aerial view, satellite image, underwater scene, panorama, silhouette,
  still life, product on a white background, black and white picture, sepia picture, old photograph, blurry picture,
  dark picture, overexposed picture, long exposure, security camera footage, view from a car, view from a window
medical image: x-ray, mri scan, ultrasound scan, cells under a microscope, thermal image
graphic: >-
  illustration, cartoon, comic strip, 3d rendering, pixel art, clip art, logo, icon, diagram, chart, blueprint, screenshot,
  video game, web page, advertisement, meme, collage, abstract art, plain background, random noise
text: document, handwriting, receipt, form, spreadsheet, presentation slide, whiteboard, label, sign, barcode, qr code, numbers
