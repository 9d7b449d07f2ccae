// Follows a stream of server-sent events, and reconnects after any failure.

export function follow(url, onMessage, onLost) {
  let source;
  let retry;

  function open() {
    source?.close();
    clearTimeout(retry);
    // A browser allows six connections to a host, so a hidden tab closes its stream.
    if (document.hidden) return;
    source = new EventSource(url);
    source.onmessage = (message) => onMessage(JSON.parse(message.data));
    source.onerror = () => {
      source.close();
      onLost();
      retry = setTimeout(open, 1000);
    };
  }

  document.addEventListener("visibilitychange", open);
  open();
}
