"""Documents, word vectors, the two corpora and the text models."""

import json
import random
import shutil

import pytest
import torch

import gsl_models as gm
from gsl_models.cli import main
from gsl_models.data import load_dataset
from gsl_models.data.text import tokenize
from gsl_models.data.vectors import TABLE_RMS, word_vectors
from gsl_models.nn import State
from gsl_models.nn.text import TextEncoder

TOPICS = [["cat", "dog", "fur"], ["car", "road", "fuel"]]
WORDS = [*TOPICS[0], *TOPICS[1], "the", "."]


@pytest.fixture
def glove(tmp_path):
    rows = torch.randn(len(WORDS), 6).tolist()
    path = tmp_path / "glove.txt"
    path.write_text("".join(" ".join(map(str, [w, *r])) + "\n" for w, r in zip(WORDS, rows)))  # noqa: B905
    return path


def texts(count):
    rng = random.Random(0)
    return [" ".join(rng.choices([*TOPICS[i % 2], "The"], k=4 + i % 9)) + "." for i in range(count)]


def test_tokens():
    assert tokenize("Don't  STOP... é_1") == ["don", "'", "t", "stop", "...", "é_1"]
    assert len(tokenize("a " * 2000)) == 1000


def test_vocabulary_keeps_the_commonest_words(glove):
    corpus = ["cat cat cat dog dog car car car car fur"]
    assert gm.vocabulary(corpus, glove, min_count=2)["words"] == ["<unk>", "car", "cat", "dog"]
    words = gm.vocabulary(corpus, glove, size=2, min_count=1)
    graphs = gm.documents(["Cat dog car", "", "<unk>"], words)
    assert graphs.x.tolist() == [2, 0, 1, 0, 0, 0, 0]
    assert graphs.node_ptr.tolist() == [0, 3, 4, 7]
    assert not words["vectors"][0].any()


@pytest.mark.parametrize(
    "content",
    [
        "cat 1 2\ndog 3 4\n",
        "\ufeffcat 1 2\r\n\r\ndog 3 4",
        "2 2\ncat 1 2 \ndog 3 4 \n",
        "cat\t1\t2\ndog\t3\t4\n",
        "Cat 9 9\ncat 1 2\nCAT 8 8\ndog house 7 7\nDog 3 4\n",
    ],
)
def test_vector_files_as_saved(content, tmp_path):
    (tmp_path / "v.txt").write_bytes(content.encode())
    vectors = word_vectors(["dog", "cat", "emu"], tmp_path / "v.txt")
    assert vectors[:2].tolist() == [[3, 4], [1, 2]]
    assert 0 < vectors[2].abs().max() < 0.1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,1,2\n", "line 1: expected a word"),
        ("cat 1 2\ndog 3\n", "line 2"),
        ("cat 1 nan\n", "line 1"),
        ("emu 1 2\n", "none of the 2 words"),
    ],
)
def test_bad_vector_files(content, message, tmp_path):
    (tmp_path / "v.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        word_vectors(["cat", "dog"], tmp_path / "v.txt")


def test_missing_vector_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file of word vectors"):
        word_vectors(["cat"], str(tmp_path / "glove.txt"))


def test_vectors_from_an_embedding_table(tmp_path):
    transformers = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "##s"]
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=7, **sizes))
    model.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    table = model.get_input_embeddings().weight.detach()
    table = table * TABLE_RMS / table.square().mean().sqrt()
    expected = torch.stack((table[5], table[5:].mean(0)))
    torch.testing.assert_close(word_vectors(["cat", "cats"], tmp_path), expected)


@pytest.mark.parametrize("sizes", [[4, 1, 7], [5], [3, 3, 3], [2, 9, 1, 30, 9, 4, 17, 1, 6, 11]])
def test_encoder_equals_a_bidirectional_lstm_on_each_document(sizes):
    encoder, lstm = TextEncoder(torch.randn(9, 5), 6, 0.0), torch.nn.LSTM(5, 3, bidirectional=True)
    for direction, suffix in zip(encoder.directions, ("", "_reverse"), strict=True):
        direction.load_state_dict({k: getattr(lstm, k + suffix) for k in direction.state_dict()})
    tokens = torch.randint(9, (sum(sizes),))
    layout = State.of(tokens, batch=torch.repeat_interleave(torch.tensor(sizes))).layout
    words, states = encoder(tokens, layout)
    wanted = torch.cat([lstm(part)[0] for part in words.split(sizes)])
    torch.testing.assert_close(states, wanted)
    torch.testing.assert_close(
        torch.autograd.grad(states.square().sum(), list(encoder.parameters())),
        torch.autograd.grad(wanted.square().sum(), list(lstm.parameters())),
    )


@pytest.mark.parametrize("name", ["bilstm", "knn-gcn", "idgl"])
def test_learns_topics_and_predicts_new_texts(name, glove, tmp_path):
    graphs = gm.documents(texts(60), gm.vocabulary(texts(60), glove), [0, 1] * 30)
    gm.fit(name, graphs, epochs=8, lr=0.05, hidden=8, text_dropout=0.1).save(tmp_path / "m.pt")
    result = gm.load(tmp_path / "m.pt")
    new = gm.documents(["road fuel car zebra", "the dog cat fur."], result.model.shape.extras)
    assert result.predict(new).argmax(1).tolist() == [1, 0]


def test_max_tokens_reads_the_start(glove):
    words = gm.vocabulary(texts(20), glove, min_count=1)
    result = gm.fit("idgl", gm.documents(texts(20), words, [0, 1] * 10), epochs=1, max_tokens=2)
    torch.testing.assert_close(*result.predict(gm.documents(["cat dog", "cat dog car"], words)))


def write_corpora(root):
    for i, text in enumerate(texts(60)):
        part = "test" if i >= 40 else "train"
        post = root / "20news" / f"20news-bydate-{part}" / f"group.{i % 2}" / str(i)
        post.parent.mkdir(parents=True, exist_ok=True)
        post.write_bytes(text.encode() + b"\xff")
    author = root / "MRD" / "scaledata" / "A+B"
    author.mkdir(parents=True)
    (author / "subj.A+B").write_text("\n".join(texts(60)) + "\n")
    (author / "rating.A+B").write_text("0.2\n0.9\n" * 30)


@pytest.mark.parametrize(
    ("name", "folder", "archive", "sizes"),
    [
        ("20News", "20news", "20news-bydate", [28, 12, 20]),
        ("MRD", "MRD", "scale_data", [36, 12, 12]),
    ],
)
def test_corpora(name, folder, archive, sizes, glove, tmp_path, capsys):
    loose, packed = tmp_path / "loose", tmp_path / "packed"
    with pytest.raises(FileNotFoundError, match=archive):
        load_dataset(name, loose, vectors=glove)
    write_corpora(loose)
    shutil.make_archive(packed / folder / archive, "xztar", loose / folder)
    one, other = (load_dataset(name, root, vectors=glove) for root in (loose, packed))
    assert [len(ids) for ids in one.split(0)] == sizes
    assert torch.equal(one.data.x, other.data.x)
    assert torch.equal(one.data.y, other.data.y)
    options = ["--root", str(packed), "--vectors", str(glove), "--epochs", "1", "--json"]
    assert main(["train", "idgl", "--dataset", name, *options]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["sigmoid"] == (name == "MRD")
