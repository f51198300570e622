"""The calling program's OpenCV settings are restored, however calls overlap."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest

from cleanplate.engine.opencv_state import isolate_opencv


@pytest.fixture(autouse=True)
def _use_three_opencv_threads():
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    yield
    cv2.setNumThreads(thread_count)


def test_calls_that_overlap_on_two_threads_restore_the_settings():
    first_call, second_call = isolate_opencv(True), isolate_opencv(True)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        used_ipp = first.submit(cv2.ipp.useIPP).result()
        first.submit(first_call.__enter__).result()
        second.submit(second_call.__enter__).result()
        first.submit(first_call.__exit__, None, None, None).result()
        assert cv2.getNumThreads() == 1
        assert first.submit(cv2.ipp.useIPP).result() == used_ipp
        assert not second.submit(cv2.ipp.useIPP).result()
        second.submit(second_call.__exit__, None, None, None).result()
        assert second.submit(cv2.ipp.useIPP).result() == used_ipp
    assert cv2.getNumThreads() == 3


def test_an_exception_restores_the_thread_count():
    with pytest.raises(KeyError), isolate_opencv(single_threaded=True):
        raise KeyError
    assert cv2.getNumThreads() == 3


def test_a_thread_count_that_the_caller_sets_meanwhile_stays():
    with isolate_opencv(single_threaded=True):
        cv2.setNumThreads(5)
    assert cv2.getNumThreads() == 5
