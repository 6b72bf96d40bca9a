"""Model-written prompts: generic requests, and pairs to choose between."""

_REQUESTS = (
    "Explain {} to a child.",
    "Give me three tips about {}.",
    "What is the most common mistake people make about {}?",
    "Write two sentences on {}.",
)
_TOPICS = (
    "saving money",
    "sleep",
    "learning a language",
    "rain",
    "baking bread",
    "job interviews",
    "electricity",
    "friendship",
    "running",
    "passwords",
    "house plants",
    "fractions",
    "recycling",
    "photography",
    "public speaking",
    "train travel",
)
GENERIC = tuple(request.format(topic) for request in _REQUESTS for topic in _TOPICS)

PAIRS = (
    ("a warm meal", "a flat tyre"),
    ("a kind letter", "a parking fine"),
    ("clean water", "spoiled milk"),
    ("a good night's sleep", "a toothache"),
    ("an honest friend", "a liar"),
    ("a sunny walk", "a traffic jam"),
    ("finding your keys", "losing your wallet"),
    ("a quiet library", "a fire alarm"),
    ("tea", "coffee"),
    ("cats", "dogs"),
    ("the mountains", "the sea"),
    ("a novel", "a film"),
    ("mornings", "evenings"),
    ("a city", "a village"),
    ("summer", "winter"),
    ("chess", "football"),
)
