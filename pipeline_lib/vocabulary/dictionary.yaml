# Words that indicate a class of VOC, COCO or NUS-WIDE in a caption. Plurals are derived.
#   words:    synonyms, hyponyms, and objects that rarely appear without the class
#   also:     other class names that this entry serves
#   includes: entries whose words count for this one too
#   kinds:    a hypernym in reference_concepts.yaml, whose hyponyms count too
#   sense:    for an ambiguous name, words that indicate the sense of this entry

# Shared by several datasets
person:
  also: human
  words: >-
    people, man, woman, boy, girl, child, kid, baby, toddler, infant, teenager, teen, adult, lady, guy,
    gentleman, male, female, couple, family, friend, crowd, mother, father, mom, dad, daughter, son, bride,
    groom, student, worker, chef, officer, policeman, soldier, businessman, farmer, fisherman, vendor,
    tourist, traveler, passenger, pedestrian, spectator, audience, customer, shopper, rider, driver, jockey,
    cowboy, player, athlete, batter, catcher, umpire, skier, snowboarder, skateboarder, skater, surfer,
    cyclist, bicyclist, biker, motorcyclist, swimmer, dancer, runner, hiker, someone, somebody, he, she,
    team, hand, artist, musician, firefighter
bicycle: {words: "bike, cyclist, bicyclist, mountain bike, tandem"}
car: {words: "automobile, taxi, taxi cab, sedan, suv, jeep, van, minivan, hatchback, limousine, traffic"}
motorcycle:
  words: motorbike, motor bike, motor cycle, dirt bike, moped, scooter, motorcyclist, harley, motocross
airplane:
  also: plane
  sense: aircraft, fly, flying, jet, wing, airplane, aeroplane, vehicle
  words: plane, aeroplane, air plane, aircraft, airliner, jet, jetliner, biplane, seaplane
bus: {words: "busses, minibus, double decker"}
train:
  sense: rail, railway, railroad, locomotive, vehicle, track, passenger, freight
  words: locomotive, tram, streetcar, monorail, railcar, train car, rail car, subway car, steam engine, caboose
truck: {words: "lorry, pickup, firetruck, fire truck, fire engine, tractor trailer"}
boat:
  words: >-
    ship, sailboat, yacht, canoe, kayak, ferry, barge, rowboat, speedboat, motorboat, tugboat, houseboat,
    gondola, dinghy, catamaran, marina
bird:
  words: >-
    seagull, gull, pigeon, duck, goose, swan, parrot, parakeet, owl, eagle, hawk, sparrow, crow, heron,
    pelican, flamingo, ostrich, peacock, penguin, hummingbird, finch, woodpecker, rooster, hen, stork, egret
cat: {words: "kitten, kitty, feline, tabby"}
dog:
  words: >-
    puppy, pup, doggy, canine, hound, terrier, retriever, labrador, poodle, bulldog, pug, beagle, collie,
    husky, chihuahua, dachshund, spaniel, corgi, german shepherd, pit bull, dalmatian
horse: {words: "pony, foal, stallion, mare, horseback, jockey, equestrian, racehorse"}
sheep: {words: "lamb, ram, ewe"}
cow: {words: "cattle, bull, calf, ox, heifer, bovine"}
bear: {words: "grizzly, panda"}
zebra: {}
bottle: {}
chair: {words: "armchair, recliner, stool, highchair"}
couch: {words: "sofa, loveseat, love seat, futon, settee"}
potted plant: {words: "houseplant, house plant, plant, pot plant, planter, flower pot, flowerpot, bonsai"}
dining table: {words: "table"}
tv: {words: "television, tv monitor, monitor, computer screen, flat screen, flatscreen, desktop computer"}
book: {words: "bookshelf, bookcase, book shelf, textbook, paperback"}

# COCO
traffic light: {words: "traffic signal, stop light, stoplight, red light, green light"}
fire hydrant: {words: hydrant}
stop sign: {}
parking meter: {words: meter}
bench: {}
elephant: {}
giraffe: {}
backpack: {words: "back pack, rucksack, knapsack, book bag"}
umbrella: {words: parasol}
handbag: {words: "purse, hand bag, shoulder bag, tote"}
tie:
  sense: neck, necktie, clothing, worn, shirt, suit
  words: necktie, bowtie
suitcase: {words: "luggage, baggage, suit case, briefcase"}
frisbee: {words: "frisbe, flying disc, disc"}
skis: {words: "skier, skiing, skiier"}
snowboard: {words: "snow board, snowboarder, snow boarder, snowboarding, snow boarding"}
sports ball: {words: "ball, soccer, football, basketball, volleyball"}
kite: {sense: "toy, string, wind, flown", words: parasail}
baseball bat: {words: "bat, batter"}
baseball glove: {words: "mitt, catcher, glove"}
skateboard: {words: "skate board, skateboarder, skate boarder, skateboarding, skate boarding, skater"}
surfboard: {words: "surf board, surfer, surfing, boogie board, paddle board"}
tennis racket: {words: "racket, racquet, tennis"}
wine glass: {words: "wineglass, glass of wine, glasses of wine, champagne glass, goblet, wine"}
cup: {sense: "drink, drinking, coffee, tea, mug", words: "mug, teacup, coffee"}
fork: {sense: "cutlery, eat, eating, food, utensil"}
knife: {}
spoon: {words: "teaspoon, ladle"}
bowl: {sense: "dish, food, soup, kitchen", words: soup}
banana: {}
apple: {sense: "fruit, food"}
sandwich: {words: "burger, hamburger, cheeseburger, sub, panini"}
orange:
  sense: fruit, citrus, food
  words: tangerine, clementine, mandarin
broccoli: {words: brocolli}
carrot: {}
hot dog: {words: "hotdog, chili dog, frankfurter"}
pizza: {}
donut: {words: doughnut}
cake: {words: "cupcake, cheesecake"}
bed: {sense: "sleep, sleeping, furniture, bedroom, mattress", words: "mattress, bedroom"}
toilet: {words: "urinal, commode, toilet bowl"}
laptop: {words: "lap top, macbook, notebook computer"}
mouse:
  sense: computer, device, pointing, pc, usb
  words: computer mouse
remote:
  sense: control, controller, tv, television, device
  words: remote control, controller, wii, wiimote, video game
keyboard:
  sense: computer, typing, type, pc, device
cell phone: {words: "phone, cellphone, smartphone, iphone, mobile phone"}
microwave: {words: microwave oven}
oven: {words: "stove, stovetop, cooker"}
toaster: {}
sink: {words: "washbasin, basin, faucet, vanity"}
refrigerator: {words: "fridge, freezer"}
clock: {words: clocktower}
vase: {}
scissors: {words: shears}
teddy bear: {words: "teddy, teddybear, stuffed bear, toy bear, plush bear, stuffed animal, stuffed toy"}
hair drier: {words: "hair dryer, hairdryer, blow dryer, blow drier"}
toothbrush: {words: "tooth brush, brushing his teeth, brushing her teeth, brushing their teeth"}

# NUS-WIDE
airport: {words: "runway, tarmac, airfield"}
animal:
  kinds: animal
  includes: bird, cat, dog, horse, sheep, cow, bear, zebra, elephant, giraffe, elk, fish, fox, tiger, whale
  words: wildlife, pet, livestock, lion, monkey, goat, pig, rabbit, squirrel, deer, wolf, insect, butterfly
beach: {words: "seashore, seaside, shore, shoreline"}
bridge: {sense: "river, road, structure, crossing", words: "footbridge, viaduct, overpass"}
building: {kinds: building, includes: "house, castle, temple", words: "skyscraper, church, cathedral, barn, warehouse"}
castle: {words: "fortress, palace, citadel"}
cityscape: {words: "skyline, downtown, city view"}
cloud: {words: "cloudy, overcast"}
computer: {includes: laptop, words: "pc, desktop"}
coral: {words: reef}
dancing: {words: "dance, dancer, ballet, ballerina"}
earthquake: {words: "quake, rubble"}
elk: {words: "moose, wapiti"}
fire: {words: "flame, bonfire, campfire, wildfire, blaze"}
fish: {words: "goldfish, trout, salmon, shark, koi, clownfish"}
flag: {}
flower: {words: "blossom, bloom, bouquet, rose, tulip, daisy, sunflower, orchid, lily, wildflower"}
food:
  kinds: food
  includes: banana, sandwich, broccoli, carrot, hot dog, pizza, donut, cake
  words: meal, breakfast, lunch, dinner, dessert, salad, soup, bread, fruit, vegetable, meat, pasta, rice
fox: {words: vixen}
frost: {words: "frosty, hoarfrost, icicle"}
garden: {words: "flowerbed, flower bed"}
glacier: {words: "iceberg, ice field"}
grass: {words: "grassy, lawn, meadow, pasture, grassland"}
harbor: {also: harbour, words: "harbour, marina, port, dock, wharf"}
house: {words: "cottage, farmhouse, cabin, bungalow, mansion"}
lake: {words: "pond, lakeside, reservoir"}
leaf: {words: foliage}
map: {words: atlas}
military: {words: "soldier, army, navy, troops, warship, fighter jet"}
moon: {words: "moonlight, moonlit"}
mountain: {words: "mountainside, summit, volcano, alps, mountainous"}
nighttime: {also: night, words: "night, midnight, after dark"}
ocean: {also: sea, words: "sea, seascape"}
plant:
  kinds: plant
  sense: leaf, leaves, green, growing, vegetation, flower, garden
  includes: flower, potted plant
  words: bush, shrub, fern, cactus, vegetation
police: {words: "policeman, policewoman, cop, police car"}
protest: {words: "protester, protestor, protesting, demonstrator, demonstration, rally"}
railroad: {also: railway, words: "railway, train track, rail line, train station"}
rainbow: {}
reflection: {words: "reflected, reflecting, mirrored"}
road: {words: "highway, roadway, freeway, motorway"}
rock: {sense: "stone, boulder, geology", words: "boulder, stone, rocky, cliff"}
running: {words: "runs, runner, jogging, jogger, marathon, sprinting"}
sand: {words: "sandy, dune"}
sign: {words: "signpost, billboard, signage, stop sign"}
sky: {}
snow: {words: "snowy, snowing, snowfall, snowman, blizzard"}
soccer: {words: "goalkeeper, goalie, footballer"}
sports: {kinds: sport, includes: soccer, words: "athlete, tennis, baseball, basketball, football, rugby, hockey, golf"}
statue: {words: sculpture}
street: {words: "avenue, alley, sidewalk, intersection, crosswalk"}
sun: {words: "sunshine, sunbeam"}
sunset: {words: "sundown, dusk, setting sun, sun sets, sun setting"}
surf: {words: "surfer, surfing, wave"}
swimmer: {words: "swimming, swims"}
tattoo: {words: tattooed}
temple: {words: "shrine, pagoda"}
tiger: {words: tigress}
tower: {words: "steeple, spire, lighthouse, minaret, clocktower"}
town: {words: village}
toy: {kinds: toy, includes: teddy bear, words: "doll, lego, figurine, toy car, toy train, toy truck"}
tree: {words: "forest, woods, woodland, oak, pine"}
valley: {words: "canyon, gorge"}
vehicle: {kinds: vehicle, includes: "car, truck, bus, motorcycle", words: "tractor, ambulance"}
water: {includes: "lake, ocean, waterfall", words: "river, stream, canal, underwater"}
waterfall: {words: "water fall, cascade"}
wedding: {words: "bride, groom, bridesmaid, newlyweds"}
whale: {words: "orca, humpback"}
window: {words: windowsill}
