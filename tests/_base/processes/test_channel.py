import pickle

from compiler_testing._base.processes.channel import Channel


def test_event_that_is_half_written_waits_for_its_rest(tmp_path):
    path, data = tmp_path / "events", pickle.dumps("x" * 100_000)
    channel = Channel(str(path))
    channel.send("first")
    received = []
    for part in (data[:1], data[1:5], data[5:70_000], data[70_000:]):
        with path.open("ab") as file:
            file.write(part)
        received.append([len(event) for event in channel.receive()])
    channel.close()
    assert received == [[5], [], [], [100_000]]
