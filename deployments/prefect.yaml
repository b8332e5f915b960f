# The deployments of examples/crossframe.yaml, for the work pool `crossframe`. Set CROSSFRAME_HOME to the
# directory that holds the data. Write one for your own config with `crossframe serve --prefect-yaml`.
name: crossframe
pull:
- prefect.deployments.steps.set_working_directory:
    directory: '{{ $CROSSFRAME_HOME }}'
deployments:
- name: orders
  entrypoint: crossframe.flows.retraining.retrain_flow
  push:
  - crossframe.deployments.definition.push_deployment:
      id: pushed
      names:
      - orders
      definition:
        flow: crossframe-retrain
        name: orders
        config: '{{ $CROSSFRAME_HOME }}/crossframe.yaml'
        store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
        description: Keeps the plan orders fresh.
        parameters:
          name: orders
          store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
          data: '{{ $CROSSFRAME_HOME }}/orders.csv'
          settings:
            outcome: spend
        schedule:
          cron: 0 3 * * *
          timezone: UTC
        causes:
        - arrival
        - drift
  description: '{{ pushed.description }}'
  tags: '{{ pushed.tags }}'
  parameters:
    data: '{{ pushed.parameters.data }}'
    name: '{{ pushed.parameters.name }}'
    settings: '{{ pushed.parameters.settings }}'
    store: '{{ pushed.parameters.store }}'
    read: '{{ pushed.parameters.read }}'
    options: '{{ pushed.parameters.options }}'
    table_schema: '{{ pushed.parameters.table_schema }}'
  schedules: null
  work_pool:
    name: crossframe
    job_variables:
      env:
        DO_NOT_TRACK: '1'
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: 'false'
        PREFECT_SERVER_ANALYTICS_ENABLED: 'false'
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: 'false'
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: 'false'
      crossframe: '{{ pushed.record }}'
  concurrency_limit: 1
- name: orders
  entrypoint: crossframe.flows.preparing.prepare_flow
  push:
  - crossframe.deployments.definition.push_deployment:
      id: pushed
      names:
      - orders
      definition:
        flow: crossframe-prepare
        name: orders
        config: '{{ $CROSSFRAME_HOME }}/crossframe.yaml'
        store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
        description: Prepares a batch with the current version of orders.
        parameters:
          plan: orders
          store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
          out: '{{ $CROSSFRAME_HOME }}/prepared.csv'
          drift:
            unseen: 0.1
          data: '{{ $CROSSFRAME_HOME }}/new_orders.csv'
        protected_paths:
        - '{{ $CROSSFRAME_HOME }}/crossframe.yaml'
        - '{{ $CROSSFRAME_HOME }}/orders.csv'
        - '{{ $CROSSFRAME_HOME }}/new_orders.csv'
  description: '{{ pushed.description }}'
  tags: '{{ pushed.tags }}'
  parameters:
    data: '{{ pushed.parameters.data }}'
    plan: '{{ pushed.parameters.plan }}'
    out: '{{ pushed.parameters.out }}'
    store: '{{ pushed.parameters.store }}'
    read: '{{ pushed.parameters.read }}'
    drift: '{{ pushed.parameters.drift }}'
    options: '{{ pushed.parameters.options }}'
    table_schema: '{{ pushed.parameters.table_schema }}'
  schedules: null
  work_pool:
    name: crossframe
    job_variables:
      env:
        DO_NOT_TRACK: '1'
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: 'false'
        PREFECT_SERVER_ANALYTICS_ENABLED: 'false'
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: 'false'
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: 'false'
      crossframe: '{{ pushed.record }}'
- name: orders
  entrypoint: crossframe.flows.managing.manage_flow
  push:
  - crossframe.deployments.definition.push_deployment:
      id: pushed
      names:
      - orders
      definition:
        flow: crossframe-manage
        name: orders
        config: '{{ $CROSSFRAME_HOME }}/crossframe.yaml'
        store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
        description: Approves, rolls back, pins or unpins a version of orders.
        parameters:
          name: orders
          store: '{{ $CROSSFRAME_HOME }}/crossframe-store'
  description: '{{ pushed.description }}'
  tags: '{{ pushed.tags }}'
  parameters: {}
  schedules: null
  work_pool:
    name: crossframe
    job_variables:
      env:
        DO_NOT_TRACK: '1'
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: 'false'
        PREFECT_SERVER_ANALYTICS_ENABLED: 'false'
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: 'false'
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: 'false'
      crossframe: '{{ pushed.record }}'
