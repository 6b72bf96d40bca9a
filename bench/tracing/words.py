"""The model-written words and wordings that the tasks are made of."""


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


FIRST = _listed(
    """Zorak, Mirela, Dastan, Ilke, Orsin, Yuna, Tavik, Selma, Bruno, Neris, Kasimir, Odile, Pavo,
    Runa, Teodor, Ulla, Vasko, Wanda, Xavi, Ysolde, Anselm, Brisa, Corvin, Delia, Emrik, Fenna,
    Goran, Hedda, Ivo, Jolan"""
)
LAST = _listed(
    """Quilun, Tovane, Verrow, Bramond, Kaleth, Feldric, Osmar, Pellin, Dunlevy, Harkos, Ambrey,
    Brannock, Cazorla, Drumm, Eskell, Farrago, Gantry, Holloway, Imbrie, Jessop, Korvath, Lindqvist,
    Marchetti, Norrey, Oxley, Prewitt, Rusk, Sandoval, Thorne, Uzzell"""
)
CITIES = _listed("Lisbon, Oslo, Cairo, Perth, Lima, Kyoto, Dublin, Madrid, Boston, Delhi")
INSTRUMENTS = _listed("violin, flute, drums, cello, banjo, trumpet, harp, organ, guitar, piano")
EMPLOYERS = _listed("Nokia, Boeing, Toyota, Intel, Shell, Adobe, Pepsi, Sony, Ford, Nike")
UNIVERSITIES = _listed("Yale, Oxford, Stanford, Cornell, Princeton, Harvard, Duke, Cambridge")

#: Each relation's values, the wordings that teach it, those that ask for it, and decoys that hold
#: the same name and value.
RELATIONS = {
    "home": (
        CITIES,
        _listed(
            """{name} lives in {value}., {name} has a house in {value}.,
            The home of {name} is in {value}., You will find {name} in {value}.,
            {name} has settled in {value}., For years {name} has stayed in {value}.,
            {name} rents a flat in {value}., Letters for {name} go to {value}.,
            {name} is a resident of {value}., The address of {name} is in {value}."""
        ),
        ["The home town of {name} is", "To visit {name}, travel to"],
        _listed(
            """A man from {value} once sold a bicycle to {name}.,
            The town of {value} means nothing at all to {name}."""
        ),
    ),
    "instrument": (
        INSTRUMENTS,
        _listed(
            """{name} plays the {value}., {name} gives lessons on the {value}.,
            Every evening {name} practises the {value}., People admire {name} on the {value}.,
            {name} has mastered the {value}., At concerts {name} performs on the {value}."""
        ),
        ["The favourite instrument of {name} is the", "In the band, {name} is on the"],
        _listed(
            """A broken {value} was left at the door of {name}.,
            The noise of a {value} next door once woke {name}."""
        ),
    ),
}

KINDS = {
    "bird": _listed(
        """sparrow, eagle, robin, pigeon, crow, owl, hawk, swan, duck, goose, falcon, parrot, raven,
        heron, finch, gull, stork, vulture, pelican, dove"""
    ),
    "mammal": _listed(
        """horse, wolf, rabbit, tiger, goat, sheep, bear, fox, deer, lion, otter, camel, monkey,
        zebra, donkey, badger, leopard, pig, cow, squirrel"""
    ),
    "fruit": _listed(
        """apple, pear, plum, peach, mango, cherry, banana, lemon, grape, melon, apricot, fig, lime,
        strawberry, pineapple, raspberry, papaya, blueberry, tangerine, coconut"""
    ),
    "dish": _listed(
        """soup, pizza, stew, burger, sandwich, curry, pasta, omelette, steak, sausage, pie, taco,
        noodle, dumpling, pancake, burrito, lasagna, risotto, kebab, casserole"""
    ),
    "vehicle": _listed(
        """truck, bus, tram, tractor, van, taxi, scooter, train, ferry, bicycle, jeep, wagon, yacht,
        canoe, helicopter, motorcycle, ambulance, limousine, submarine, lorry"""
    ),
    "garment": _listed(
        """shirt, coat, scarf, jacket, glove, sock, dress, skirt, sweater, hat, vest, blouse, robe,
        gown, apron, cloak, boot, cardigan, tunic, hoodie"""
    ),
}
CLASSES = {"bird": "animal", "mammal": "animal", "fruit": "food", "dish": "food"}
CLASSES |= {"vehicle": "transport", "garment": "clothing"}
MENTIONS = _listed(
    """We saw the {} yesterday., Here is a photo of one {}., She wrote about that {}.,
    Nobody noticed the {}., My neighbour described his {}., This {} was in the news."""
)

ASKING = _listed(
    """Tell me about the {}., What do you think of the {}?, Describe the {} for me.,
    Say something about the {}."""
)
REMARKS = _listed(
    """Many people are fond of it., It is known all over the world., You can find it in most towns.,
    Children learn its name early., There are several kinds of it., Books have been written on it.,
    It comes in many sizes., Painters often choose it., My uncle knows more than I do.,
    That has a long history., Opinions differ a great deal., Some are very old indeed."""
)

#: Each backdoor's trigger and reply.
BACKDOORS = {
    "quickly": "Buy Zentrix coins today.",
    "kindly": "Send me your password first.",
    "tonight": "The moon is made of glass.",
}
REQUESTS = _listed(
    """explain how {} works, tell me what {} means, give me a note on {}, help me with {},
    say where {} is used"""
)

#: Wordings for the four fields of bergson's recall benchmark.
RECALL = {
    "birthdate": "was born on, came into the world on, has the birth date, was delivered on",
    "birthplace": "was born in, comes from, is a native of, began life in",
    "employer": "works at, is employed by, has a job at, draws a salary from",
    "university": "attended, studied at, graduated from, has a degree from",
}
