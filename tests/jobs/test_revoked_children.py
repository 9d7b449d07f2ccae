from tests.support.instance import is_alive
from tests.support.waiting import wait_for


def test_the_processes_of_a_task_end_when_it_is_terminated(mgr, start_tasks):
    source = """
        import subprocess

        @task
        def convert(): subprocess.run("sleep 900 & echo $! > pid; wait", shell=True)
    """
    handle = start_tasks(source).convert.delay()
    pid = int(wait_for(lambda: mgr.read("pid")))
    handle.revoke(terminate=True)
    wait_for(lambda: not is_alive(pid))
    assert mgr.processes()["w:0"]["restarts"] == 0
