# export DROPNET_API_KEY=$(openssl rand -hex 24)
# docker compose -f serve/compose.yaml up cpu     (or: up gpu)
#
# For your own model and detector, name the folder that holds them, which is mounted as /models:
# export MODELS_FOLDER=/srv/shop DROPNET_MODELS=/models/shop-model DROPNET_DETECTORS=/models/people.onnx
name: dropnet

# Without MODELS_FOLDER, this is an empty volume.
x-models: &models "${MODELS_FOLDER:-models}:/models:ro"

x-service: &service
  environment:
    DROPNET_API_KEY: ${DROPNET_API_KEY:?make a key with openssl rand -hex 24}
    DROPNET_API_KEYS: ${DROPNET_API_KEYS:-}
    DROPNET_CORS_ORIGINS: ${DROPNET_CORS_ORIGINS:-}
    DROPNET_MODELS: ${DROPNET_MODELS:-}
    DROPNET_DETECTORS: ${DROPNET_DETECTORS:-}
  # Remove the address to let other machines in.
  ports: ["127.0.0.1:3000:3000"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Docker's default log has no size limit, and each request writes a line.
  logging: { driver: local }
  restart: unless-stopped
  stop_grace_period: 60s

services:
  cpu:
    <<: *service
    build: { context: .., target: cpu }
    volumes: [*models]
    mem_limit: 3g

  gpu:
    <<: *service
    profiles: [gpu]
    build: { context: .., target: gpu }
    volumes: [*models, "engines:/cache"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  engines:
  models:
