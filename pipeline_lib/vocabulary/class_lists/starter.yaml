# Everyday photo tags, for trying wordsight without a list of your own. Copy it and keep what you need.

person:
baby: {parent: person}
child: {parent: person}
crowd: {parent: person}
couple: {parent: person, description: two people in love}
group photo: {parent: person, description: several people posing together}

animal:
dog: {parent: animal}
cat: {parent: animal}
horse: {parent: animal}
cow: {parent: animal}
sheep: {parent: animal}
goat: {parent: animal}
pig: {parent: animal}
rabbit: {parent: animal}
deer: {parent: animal}
squirrel: {parent: animal}
fox: {parent: animal}
bear: {parent: animal}
monkey: {parent: animal}
elephant: {parent: animal}
lion: {parent: animal}
giraffe: {parent: animal}
camel: {parent: animal}
dolphin: {parent: animal}
whale: {parent: animal}
seal: {parent: animal, description: the sea mammal}
fish: {parent: animal, description: a live fish}
turtle: {parent: animal}
lizard: {parent: animal}
snake: {parent: animal}
frog: {parent: animal}
spider: {parent: animal}
bird: {parent: animal}
insect: {parent: animal}

duck: {parent: bird}
swan: {parent: bird}
seagull: {parent: bird}
pigeon: {parent: bird}
owl: {parent: bird}
parrot: {parent: bird}
penguin: {parent: bird}
chicken: {parent: bird, description: the farm bird}

butterfly: {parent: insect}
bee: {parent: insect}

plant:
tree: {parent: plant}
flower: {parent: plant}
grass: {parent: plant}
cactus: {parent: plant}
houseplant: {parent: plant}
autumn leaves: {parent: plant}

palm tree: {parent: tree}
christmas tree: {parent: tree}

rose: {parent: flower}
tulip: {parent: flower}
sunflower: {parent: flower}
cherry blossom: {parent: flower}
bouquet: {parent: flower}

mushroom: {description: growing in the wild}

food:
fruit: {parent: food}
vegetables: {parent: food}
bread: {parent: food}
cheese: {parent: food}
eggs: {parent: food}
meat: {parent: food}
seafood: {parent: food}
salad: {parent: food}
soup: {parent: food}
pasta: {parent: food}
noodles: {parent: food}
rice: {parent: food}
pizza: {parent: food}
burger: {parent: food}
sandwich: {parent: food}
french fries: {parent: food}
sushi: {parent: food}
curry: {parent: food}
tacos: {parent: food}
dumplings: {parent: food}
pancakes: {parent: food}
dessert: {parent: food}

apple: {parent: fruit, description: the fruit}
banana: {parent: fruit}
strawberry: {parent: fruit}
grapes: {parent: fruit}
watermelon: {parent: fruit}
citrus fruit: {parent: fruit}

cake: {parent: dessert}
ice cream: {parent: dessert}
cookies: {parent: dessert}
chocolate: {parent: dessert}
pastry: {parent: dessert}

drink:
coffee: {parent: drink}
tea: {parent: drink}
beer: {parent: drink}
wine: {parent: drink}
cocktail: {parent: drink}
juice: {parent: drink}

vehicle:
car: {parent: vehicle}
bus: {parent: vehicle}
truck: {parent: vehicle}
van: {parent: vehicle}
motorcycle: {parent: vehicle}
scooter: {parent: vehicle}
bicycle: {parent: vehicle}
train: {parent: vehicle}
tram: {parent: vehicle}
tractor: {parent: vehicle}
airplane: {parent: vehicle}
helicopter: {parent: vehicle}
hot air balloon: {parent: vehicle}
cable car: {parent: vehicle}
boat: {parent: vehicle}

sailboat: {parent: boat}
ship: {parent: boat}
kayak: {parent: boat}

building:
house: {parent: building}
skyscraper: {parent: building}
church: {parent: building}
mosque: {parent: building}
temple: {parent: building}
castle: {parent: building}
lighthouse: {parent: building}
windmill: {parent: building}
barn: {parent: building}
stadium: {parent: building}

bridge:
fountain:
statue:
ruins:
stairs:
fence:
ferris wheel:
wind turbine:
tent:

mountain:
forest:
desert:
canyon:
glacier:
volcano:
cliff:
meadow:
farmland:
vineyard:
beach:
island:

water: {description: a body of water}
sea: {parent: water}
lake: {parent: water}
river: {parent: water}
waterfall: {parent: water}
swimming pool: {parent: water}

cave:

city skyline:
street:
village:
park:
garden:
playground:
harbor:
market:
parking lot:
construction site:
cemetery:
amusement park:

road:

room: {description: the inside of a building}
kitchen: {parent: room}
living room: {parent: room}
bedroom: {parent: room}
bathroom: {parent: room}
office: {parent: room}
classroom: {parent: room}
restaurant: {parent: room}
shop: {parent: room}
museum: {parent: room}
library: {parent: room}
gym: {parent: room}
airport terminal: {parent: room}

furniture:
sofa: {parent: furniture}
chair: {parent: furniture}
table: {parent: furniture}
bed: {parent: furniture}
bookshelf: {parent: furniture}
desk: {parent: furniture}

lamp:
candle:
mirror:
clock:
cup:
bottle:
book:
fireplace:

electronics:
smartphone: {parent: electronics}
laptop: {parent: electronics}
television: {parent: electronics}
camera: {parent: electronics}
headphones: {parent: electronics}

musical instrument:
guitar: {parent: musical instrument}
piano: {parent: musical instrument}
drums: {parent: musical instrument}
violin: {parent: musical instrument}

toy:
stuffed animal: {parent: toy}
doll: {parent: toy}
toy bricks: {parent: toy}
board game: {parent: toy}

clothing:
dress: {parent: clothing}
suit and tie: {parent: clothing}
swimsuit: {parent: clothing}
costume: {parent: clothing, description: fancy dress}
hat: {parent: clothing}
shoes: {parent: clothing}

sunglasses:
eyeglasses:
jewelry:
wristwatch:
bag:
suitcase:
umbrella:

stroller:
hand tools:
balloons:
gift: {description: a wrapped present}
flag:
street sign:
tattoo:
snowman:
campfire:
fireworks:

artwork:
painting: {parent: artwork}
drawing: {parent: artwork}
graffiti: {parent: artwork}

event: {description: people gathered for an occasion}
wedding: {parent: event}
birthday party: {parent: event}
graduation: {parent: event}
concert: {parent: event}
parade: {parent: event}
protest: {parent: event}
conference: {parent: event}
barbecue: {parent: event}
picnic: {parent: event}
dinner party: {parent: event}

christmas:
halloween:
easter:

sport:
soccer: {parent: sport}
basketball: {parent: sport}
tennis: {parent: sport}
baseball: {parent: sport}
golf: {parent: sport}
volleyball: {parent: sport}
running: {parent: sport}
cycling: {parent: sport}
swimming: {parent: sport}
surfing: {parent: sport}
skiing: {parent: sport}
snowboarding: {parent: sport}
ice skating: {parent: sport}
skateboarding: {parent: sport}
rock climbing: {parent: sport}
horse riding: {parent: sport}
yoga: {parent: sport}
martial arts: {parent: sport}

hiking:
camping:
fishing:
scuba diving:
dancing:
cooking:
eating:
reading:
sleeping:
singing:
gardening:
shopping:
hugging:

sky:
clouds: {parent: sky}
blue sky: {parent: sky}
sunset: {parent: sky}
starry sky: {parent: sky}
moon: {parent: sky}
rainbow: {parent: sky}
northern lights: {parent: sky}
lightning: {parent: sky}

snow:
rain:
fog:
frost:
storm:

night: {description: taken outdoors after dark}

portrait: {description: a close view of one person's face}
selfie:
close-up: {description: a small thing seen from very near}
aerial view:
underwater:
black and white:
silhouette:
reflection: {description: a scene mirrored in water or glass}
blurry photo:
old photograph: {description: a faded print from decades ago}

document: {description: a page of text}
receipt: {parent: document}
handwriting: {parent: document}
ticket: {parent: document}
menu: {parent: document, description: a restaurant's list of dishes}
business card: {parent: document}
id card: {parent: document}

screenshot:
map:
chart: {description: a graph of data}
cartoon:
meme:
poster:
qr code:

whiteboard:
