import random
from contextlib import suppress

import pytest
from rigs.traffic import form, mutated

from keyfold.serving.access import client_of
from keyfold.serving.limits import Allowances, Capacity, Limits, Refusal
from keyfold.serving.uploads import split_form


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_greedy_client_gets_its_burst_and_its_rate_and_no_more():
    clock, chance, granted = Clock(), random.Random(0), 0
    allowances = Allowances(Limits(rate_limit=7), clock)
    for _ in range(3000):
        clock.now += chance.random() / 5
        with suppress(Refusal):
            allowances.spend("greedy", images := chance.randint(1, 20))
            granted += images
        assert granted <= 70 + 7 * clock.now
    assert granted > 70 + 7 * clock.now - 25
    allowances.spend("another", 70)


@pytest.mark.parametrize("images", [1, 3, 20, 30])
def test_retry_after_is_the_first_whole_second_that_works(images):
    allowances = Allowances(Limits(rate_limit=3), clock := Clock())
    allowances.spend("client", 30)
    with pytest.raises(Refusal) as refusal:
        allowances.spend("client", images)
    clock.now = int(refusal.value.headers["Retry-After"]) - 1
    with pytest.raises(Refusal):
        allowances.spend("client", images)
    clock.now += 1
    allowances.spend("client", images)


def test_idle_clients_take_no_memory():
    allowances = Allowances(Limits(), clock := Clock())
    for number in range(1000):
        clock.now = number
        allowances.spend(str(number), 1)
    assert len(allowances) == 10


def test_one_ipv6_network_is_one_client():
    assert client_of("2001:db8::1") == client_of("2001:db8::ffff:2") != client_of("2001:db8:0:1::1")
    assert client_of("::ffff:192.0.2.1") == client_of("192.0.2.1") != client_of("::ffff:192.0.2.2")


def test_capacity_comes_back_however_a_request_ends():
    capacity = Capacity(5, "the queue")
    with pytest.raises(Refusal, match="the queue is full"), capacity.share() as take:
        take(3)
        take(3)
    assert capacity.used == 0


def test_any_form_is_split_into_its_files_or_refused():
    chance = random.Random(0)
    pieces = (b"\r\n", b"--", b"\r\n--BOUNDAR", b"\r", b"Y", b"\0")
    for _ in range(500):
        files = [b".".join(chance.choices(pieces, k=chance.randint(0, 9))) for _ in range(chance.randint(1, 4))]
        assert split_form(form(*files), b"BOUNDARY", 4) == files
        with suppress(Refusal):
            assert len(split_form(mutated(form(*files), chance), b"BOUNDARY", 4)) <= 4
