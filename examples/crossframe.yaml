store: crossframe-store
datasets:
  orders:
    data: orders.csv
    new_data: new_orders.csv
    out: prepared.csv
    settings:
      outcome: spend
    schedule: "0 3 * * *"
    drift:
      unseen: 0.1
