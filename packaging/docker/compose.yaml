# docker compose up, and then: docker compose exec consumers amqpmgr publish hello '{"id": 1}'
services:
  rabbitmq:
    image: rabbitmq:4
    hostname: rabbitmq  # its data is stored under this name
    environment:
      RABBITMQ_DEFAULT_USER: app
      RABBITMQ_DEFAULT_PASS: ${AMQP_PASSWORD:-app}
    ports:
      - 127.0.0.1:5672:5672
    volumes:
      - rabbitmq:/var/lib/rabbitmq

  consumers:
    build:
      context: ../..
      dockerfile: packaging/docker/Dockerfile
    environment:
      AMQP_URL: amqp://app:${AMQP_PASSWORD:-app}@rabbitmq
    ports:
      - 127.0.0.1:7865:7865
    depends_on:
      - rabbitmq
    restart: unless-stopped
    # Above stopwaitsecs, so that Docker lets running messages finish.
    stop_grace_period: 70s

volumes:
  rabbitmq:
