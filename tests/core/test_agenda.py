from modeld.core.agenda import Agenda

MS = 1_000_000


def serving(*frames_ms):
    agenda = Agenda(0)
    for ms in frames_ms:
        agenda.stepped(ms * MS, ms * MS)
        agenda.tended(ms * MS, 5000 * MS, 5000 * MS, serving=True)
    return agenda


def test_inputs_are_read_once_just_before_a_frame_is_due():
    agenda = serving(100, 150)
    assert agenda.wait_ms(151 * MS) == 47
    assert [agenda.take_sampling(ms * MS) for ms in (197, 198, 199)] == [False, True, False]


def test_a_late_frame_does_not_move_that_time():
    assert serving(100, 150, 220).wait_ms(220 * MS) == serving(100, 150, 200).wait_ms(220 * MS)


def test_tending_is_put_off_only_while_frames_come_and_not_for_ever():
    agenda = serving(100)
    assert agenda.put_off_tending(150 * MS)
    assert agenda.tend_ns == 250 * MS
    assert not agenda.put_off_tending(600 * MS)
    agenda.tended(600 * MS, 5000 * MS, 5000 * MS, serving=False)
    assert not agenda.put_off_tending(601 * MS)


def test_a_silent_camera_is_checked_twice_a_second():
    agenda = serving(100)
    assert [agenda.take_camera_check(ms * MS) for ms in (599, 600, 700, 1100)] == [False, True, False, True]


def test_a_restart_that_is_due_is_not_put_off():
    agenda = Agenda(0)
    agenda.tended(100 * MS, 5000 * MS, 240 * MS, serving=True)
    assert [agenda.put_off_tending(ms * MS) for ms in (200, 250)] == [True, False]
