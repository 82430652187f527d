import numpy as np

from fedpriv.accounting.ledger import Ledger
from fedpriv.data.vocabulary import FIRST_WORD, Vocabulary
from fedpriv.nextword.sequences import cut_sequences
from fedpriv.nextword.word_pairs import WordPairTable
from fedpriv.privacy.word_pairs import PairCounter

VOCABULARY = Vocabulary(["the", "cat", "dog", "ran", "far"])


def sequences(text):
    return cut_sequences(VOCABULARY.pack([text])[0], unroll=4)


def trained(texts, words):
    counter = PairCounter(noise_multiplier=0)
    return WordPairTable.train(map(sequences, texts), words, counter, Ledger().charge)


def suggestions(table):
    """After padding, an unknown word, the start of a sentence, and then each word."""
    return [VOCABULARY.spell(word) for word in table.following]


def test_two_users_outweigh_one_who_repeats_a_pair():
    # "the dog" gets sqrt(9/18) = 0.71 from one user, and "the cat" sqrt(1/3) = 0.58 from each of
    # two. In all, "the" has sqrt(1/18) + sqrt(8/18) + 2 * 0.58 = 2.06, and so is the most frequent.
    table = trained(["the dog " * 9, "the cat ran", "the cat ran"], words=5)
    assert suggestions(table) == ["the", "the", "the", "cat", "ran", "the", "the", "the"]
    # Only the unknown "sat" and "far" are missed. The padding is no target.
    assert table.top1(sequences("the cat sat the far")) == 3 / 5


def test_words_past_the_limit_are_unknown():
    table = trained(["far dog", "ran dog", "the far", "the far", "the cat"], words=3)
    assert suggestions(table)[1:4] == ["dog", "the", "cat"]
    assert table.top1(sequences("the far dog")) == 2 / 3


def test_counts_under_four_deviations_are_dropped():
    counts = np.array([[7.9, 0, 0], [7.9, 8, 0], [7.9, 0, 9], [7.9, 10, -30]])
    table = WordPairTable.from_counts(counts, noise_std=2)
    assert list(table.following - FIRST_WORD) == [1, 1, 2, 1]


def test_a_table_of_noise_alone_suggests_the_first_word():
    table = WordPairTable.from_counts(np.array([[-1.0, 3], [0, 2]]), noise_std=1)
    assert list(table.following) == [FIRST_WORD, FIRST_WORD]
