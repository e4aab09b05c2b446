import signal

from harness import PATIENCE, ChannelClosed, eventually

CLIENTS = 100


def test_replay_shadow_a_tenth_everyone_and_back(follow, node, queue):
    reader = follow("plugin-in-staging")
    reader.use_broker(node.port)
    reader.names["orders"] = queue
    proxy = reader.start_proxy()
    # They stay connected through every step.
    clients = [proxy.connect() for _ in range(CLIENTS)]

    def is_denied(client, method):
        channel = client.channel()
        try:
            channel.call(method, queue=queue)
        except ChannelClosed as closed:
            assert closed.code == 403
            return True
        channel.close()
        return False

    def denied_a_purge():
        assert all(is_denied(client, "queue.delete") for client in clients)
        return [client for client in clients if is_denied(client, "queue.purge")]

    reader.run("echo")
    recorder, _ = reader.begin("plugin record")
    proxy.wait_for_log("recording for an operator")
    assert is_denied(clients[0], "queue.delete") and not is_denied(clients[0], "queue.purge")
    eventually(lambda: "queue.purge" in reader.run("plugin replay", status=1), "the purge to be in the file")
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(PATIENCE) == 0
    replayed = reader.run("plugin replay", status=1)
    reader.check_shown(replayed, "differences")
    assert "differences: 1\n" in replayed

    reader.run("--mode shadow")
    assert not is_denied(clients[0], "queue.purge")
    proxy.wait_for_log("shadow mode, not applied: method queue.purge")
    assert denied_a_purge() == []

    reader.check_shown(reader.run("--percent"), "% of clients")
    tenth = denied_a_purge()
    assert 0 < len(tenth) < CLIENTS / 4
    assert denied_a_purge() == tenth

    reader.run("plugin unload")
    assert denied_a_purge() == clients
    reader.run("plugin rollback")
    assert denied_a_purge() == []
