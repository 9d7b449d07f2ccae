from celery import Celery

from benchmarks.consumers import QUEUE, URL

app = Celery(broker=URL)
app.conf.update(
    task_default_queue=QUEUE,
    task_acks_late=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
)


@app.task(name="nothing")
def nothing(number: int) -> None:
    pass


if __name__ == "__main__":
    nothing.delay(1)
