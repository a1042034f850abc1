import marshal

from tercet_tools.sandbox import wire


def test_only_whole_messages_are_unpacked_wherever_the_stream_is_cut():
    messages = [4711, ("out é\ud800" * 40, "", -9, "time"), "an error", ("", "", 0, None)]
    data, ends = b"", []
    for message in messages:
        ends.append(len(data := data + marshal.dumps(message)))
    for cut in range(len(data) + 1):
        assert wire.unpack(data[:cut]) == messages[: sum(end <= cut for end in ends)]
