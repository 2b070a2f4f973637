"""Lists the English word classes that the question rules need beyond the parser's tags.

All entries are lowercase lemmas.
"""


def make_word_set(text: str) -> frozenset[str]:
    """Returns the set of the whitespace-separated words in `text`."""
    return frozenset(text.split())


# Words that say nothing about a person.
GENERIC_PERSON_WORDS = make_word_set("person someone somebody individual")
PERSON_NOUNS = GENERIC_PERSON_WORDS | make_word_set("""
    actor adult anchor artist athlete baby barber bartender biker boxer boy boyfriend bride brother
    cameraman cheerleader chef child climber coach competitor cook cop customer cyclist dad dancer
    daughter director diver doctor driver drummer fan farmer father female fighter firefighter
    fisherman folk friend gentleman girl girlfriend goalie grandfather grandma grandmother grandpa
    groom guest guitarist guy gymnast host husband instructor jockey judge kid lady lifter male man
    member mom mother musician narrator neighbor neighbour nurse officer opponent owner parent
    participant passenger pedestrian people performer pilot player policeman presenter referee
    reporter rescuer rider runner singer sister skateboarder skater skier soldier son spectator
    student stylist surfer swimmer teacher teen teenager toddler tourist trainer wife woman worker
    wrestler
""")
COLLECTIVE_NOUNS = make_word_set("audience band choir couple crew crowd family group police team")
MALE_NOUNS = make_word_set("boy brother dad father gentleman groom guy husband man son")
FEMALE_NOUNS = make_word_set("bride daughter girl lady mom mother sister wife woman")
ANIMAL_NOUNS = make_word_set("""
    animal bear bird bull cat chicken cow deer dog dolphin duck elephant fish fox goat horse kitten
    lion monkey panda parrot pet pig pup puppy rabbit raccoon sheep snake squirrel tiger whale
""")
LOCATION_NOUNS = make_word_set("""
    air airport area backyard basement bathroom beach bed bedroom bench bridge building cabinet
    chair city closet corner couch counter court desk doorway drawer dresser driveway entryway
    field floor forest fridge garage garden grass ground gym hall hallway highway hill home house
    kitchen lake lawn mountain ocean office pantry park pool porch refrigerator restaurant river
    road roof room school sea shelf sidewalk sink sofa stadium stage stair staircase station store
    stove street table town wall wood yard zoo
""")
TIME_NOUNS = make_word_set("""
    afternoon autumn dawn day dusk evening midnight month morning night noon spring summer sunrise
    sunset today tonight week weekend winter year yesterday
""")
DURATION_NOUNS = make_word_set("bit couple hour minute moment second time while")
# Nouns that are too unspecific to be an answer.
VAGUE_NOUNS = make_word_set("""
    anything content everything item lot object one other some something somewhere stuff thing
""")
# These can be true of a video whose description uses a more specific word: a kitchen is a room.
HYPERNYM_NOUNS = make_word_set("animal area be house place room")
# Singular nouns that need no article, as in "eats breakfast".
ZERO_ARTICLE_NOUNS = make_word_set("""
    baseball basketball bed breakfast clothing coffee control dinner food football front fun half
    hold home homework ice juice laundry lunch medication medicine milk music night noon paper
    paperwork part place school sight sleep soccer soda tea television tennis top trash tv view
    water wine work
""")
# The object of "take a sip" or "take place" is part of the verb, and answers no question.
LIGHT_VERB_OBJECTS = make_word_set(
    "bite break drink fun hold look part place seat sip step turn way"
)

LOCATIVE_PREPOSITIONS = make_word_set("""
    above across against along around at behind below beneath beside by down in inside into near
    next on onto outside over through to toward towards under underneath up
""")
SOURCE_PREPOSITIONS = make_word_set("from off out")
# Prepositions that can end a question, as in "What does she drink from?".
STRANDABLE_PREPOSITIONS = make_word_set(
    "at for from in into off on onto out over through to toward towards with"
)
DIRECTIONAL_ADVERBS = make_word_set("""
    ahead apart around aside away back backward backwards down downstairs forward here home in
    indoors inside left off on out outdoors outside over right somewhere there through together up
    upstairs upward
""")
# Verbs whose preposition introduces an object, not a location: "look at", "work on".
PREPOSITIONAL_VERBS = make_word_set(
    "gaze glance laugh listen look point smile stare talk turn wave work"
)
PLACEMENT_VERBS = make_word_set("lay place put set")
TRANSITIVE_VERBS = PLACEMENT_VERBS | make_word_set("""
    adjust bring carry check close cover find fix fold get give grab grasp have hold keep lift make
    open pick pour pull remove retrieve shut take throw toss use wear wipe wrap
""")
# Verbs that are incomplete without a complement.
COMPLEMENT_REQUIRING_VERBS = TRANSITIVE_VERBS | make_word_set("""
    appear be become begin come continue do end fail finish go look proceed reach seem start stop
    try
""")
# Verbs that entail their complement: "starts to run" and "is seen running" both entail running.
ASPECTUAL_VERBS = make_word_set("begin continue finish keep proceed resume see show start manage")
# Verbs that do not entail their complement, as in "pretends to drink".
REPORTING_VERBS = make_word_set("""
    appear believe claim dream hope imagine pretend say seem suggest tell think want wish wonder
""")
STATIVE_VERBS = make_word_set(
    "contain cover depict face feature hang include lead overlook read say show"
)
BODILY_ACTION_VERBS = make_word_set("laugh lie sit smile sneeze stand wake")
POSTURE_AND_MOTION_VERBS = make_word_set("come enter go lay leave lie run sit stand walk")
NEGATION_AND_HEDGE_WORDS = make_word_set("""
    almost barely hardly maybe nearly neither never no nobody none nor not nothing perhaps possibly
    probably
""")
# Conjunctions that introduce a clause that is asserted, unlike "if".
FACTUAL_CONJUNCTIONS = make_word_set(
    "after and as because before once until upon when while whilst"
)

# Groups of words that descriptions use interchangeably, separated by semicolons or line breaks.
# Only `negatives` uses them. A group that is too broad loses a "no" question, but adds no error.
_SYNONYM_GROUPS = """
    sofa couch loveseat; chair seat stool; table desk counter; floor ground; tv television
    phone cellphone smartphone telephone mobile; laptop computer; fridge refrigerator freezer
    cup glass mug bottle; picture photo photograph selfie; book magazine notebook textbook
    clothes clothing shirt jacket sweater coat sweatshirt hoodie pant laundry dress undress
    shoe boot sneaker sandal slipper; cabinet cupboard closet wardrobe pantry; door doorway
    blanket sheet comforter; towel rag cloth; pillow cushion; bag backpack purse sack
    dish plate bowl; pot pan; medicine pill medication; stair staircase stairway; light lamp
    paper homework paperwork; broom sweep; bike bicycle cycle; car vehicle automobile truck
    eat food sandwich snack meal bite chew; drink sip beverage coffee juice soda
    dog puppy pup; cat kitten; sea ocean; road street; kid child baby toddler
    go walk enter come leave exit move head step return approach; run jog sprint; jump leap hop
    take grab pick get hold carry lift grasp remove retrieve; put place set; throw toss
    close shut; look watch stare gaze glance examine; laugh smile giggle; talk speak chat
    lie lay sleep nap; wake awaken awake; clean tidy wipe wash; cut slice chop; stand rise
"""
# A concept is named by the first word of its group.
CONCEPT_BY_LEMMA = {
    word: group.split()[0]
    for group in _SYNONYM_GROUPS.strip().replace("\n", ";").split(";")
    for word in group.split()
}
