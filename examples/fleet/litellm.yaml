# Four deployments of one model. Each `id` becomes a replica's name; without one it is a hash.
model_list:
  - model_name: fleet
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8001/v1", api_key: unused}
    model_info: {id: pair-1, max_input_tokens: 4096}
  - model_name: fleet
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8002/v1", api_key: unused}
    model_info: {id: pair-2, max_input_tokens: 4096}
  - model_name: fleet
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8003/v1", api_key: unused}
    model_info: {id: pair-3, max_input_tokens: 4096}
  - model_name: fleet
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8004/v1", api_key: unused}
    model_info: {id: pair-4, max_input_tokens: 4096}

  # A model that is down, and the one that answers in its place.
  - model_name: primary
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8005/v1", api_key: unused}
  - model_name: backup
    litellm_params: {model: openai/simulation, api_base: "http://127.0.0.1:8004/v1", api_key: unused}

router_settings:
  num_retries: 0
  fallbacks: [{primary: [backup]}]
litellm_settings:
  telemetry: false
