import subprocess

from amqpmgr.demo.servers import free_port


def tls_listener(folder):
    """Makes a certificate for 127.0.0.1. Returns it, a port, and the lines for rabbitmq.conf."""
    key, certificate, port = folder / "key.pem", folder / "cert.pem", free_port()
    request = "openssl req -x509 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    config = f"listeners.ssl.1 = 127.0.0.1:{port}\n"
    config += f"ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\n"
    return certificate, port, config
