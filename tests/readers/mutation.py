"""Seeded changes to bytes, and to trees of dicts and lists such as JSON, YAML and msgpack give."""

NUMBERS = [
    *range(-2, 30),
    *(
        sign * 2**bits + step
        for bits in (7, 8, 16, 24, 31, 32, 62, 63)
        for step in (-1, 0)
        for sign in (1, -1)
    ),
    2**64 - 1,
]
TEXTS = [
    *(
        "",
        " ",
        ".",
        "..",
        "/",
        "../x",
        "/dev/zero",
        "~",
        "~nobody/x",
        "~\0",
        "a\0b",
        "a\nb",
        "\\",
        "*",
        "[",
        "%s{}",
    ),
    *("é", "\ufeff", "\u2028", "\U0001f600", "٣", "²", "0x10", "1e999", "nan", "-0", "9" * 5000, "a" * 5000),
    *("(" * 3000, "-" * 3000 + "1", "9**9**9", "a//0", "hf://o/r/f", "http://localhost/x", "s3://b/k"),
]
_ATOMS = [None, True, False, 0.5, 1e308, float("inf"), float("nan"), [], {}, [[]], {"": None}, [None]]


def some(chance):
    """Mostly one change, since most changes alone get an input refused."""
    return range(chance.choice((1, 1, 1, 2, 2, 3, 6)))


def changed_bytes(chance, content, tokens=(b"\0", b"\xff" * 10, b"\x80")):
    content = bytearray(content)
    for _ in some(chance):
        start = chance.randrange(len(content) + 1)
        end = min(len(content), start + chance.choice((1, 1, 2, 8, 64)))
        match chance.randrange(7):
            case 0 if start < end:
                content[start] ^= 1 << chance.randrange(8)
            case 1:
                content[start:end] = chance.randbytes(end - start)
            case 2:
                del content[start:end]
            case 3:
                del content[start:]
            case 4:
                content[start:start] = content[start:end] * chance.choice((1, 2, 1000))
            case _:
                content[start:start] = chance.choice(tokens) * chance.choice((1, 1, 1, 1, 3000))
    return bytes(content)


def changed_tree(chance, tree, words=()):
    """`words` are further texts that mean something to the reader."""
    root = [_copied(tree)]
    for _ in some(chance):
        places = list(_places(root))
        if len(places) > 20_000:
            break
        holder, key = chance.choice(places)
        value, (other_holder, other_key) = holder[key], chance.choice(places)
        text = chance.choice(words if words and chance.random() < 0.6 else TEXTS)
        match chance.randrange(12):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = _copied(other_holder[other_key])
            case 2:
                holder[key] = _copied(chance.choice(_ATOMS))
            case 3:
                for _ in range(chance.choice((1, 1, 40))):
                    holder[key] = chance.choice(([holder[key]], {text: holder[key]}))
            case 4 if isinstance(holder, dict):
                holder[text] = holder.pop(key) if chance.random() < 0.5 else chance.choice(NUMBERS + TEXTS)
            case 5 if isinstance(holder, list) and holder is not root:
                holder[key:key] = [_copied(value) for _ in range(chance.choice((1, 1, 30)))]
            case 6 | 7 if isinstance(value, bytes):
                holder[key] = changed_bytes(chance, value)
            case 6 | 7 if isinstance(value, str):
                cut = chance.randrange(len(value) + 1)
                holder[key] = value[:cut] + text + value[cut + chance.randrange(2) :]
            case 8:
                holder[key] = chance.choice((text, chance.choice(NUMBERS)))
            case _:
                holder[key] = chance.choice(NUMBERS) if isinstance(value, int | float) else text
    return root[0]


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _copied(tree):
    if isinstance(tree, dict):
        return {key: _copied(value) for key, value in tree.items()}
    return [_copied(value) for value in tree] if isinstance(tree, list) else tree
