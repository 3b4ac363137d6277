# List prices in US dollars for a chip and an hour, in Google Cloud's US regions. A GPU's includes
# its share of the host. Vertex AI charges more. The setting `prices` overrides any of them.
dated: "2026-10"
chips:
  v2: {on_demand: 1.50}
  v3: {on_demand: 2.00, spot: 0.60}
  v4: {on_demand: 3.22, spot: 0.97}
  v5e: {on_demand: 1.20, spot: 0.245, flex_start: 0.60}
  v5p: {on_demand: 4.20, flex_start: 2.10}
  v6e: {on_demand: 2.70, spot: 0.70, flex_start: 1.35}
  tpu7x: {on_demand: 12.00, flex_start: 6.00}
  l4: {on_demand: 0.707, spot: 0.424}
  a100: {on_demand: 3.673, spot: 2.204}
  a100-80gb: {on_demand: 5.069, spot: 3.041}
  h100: {on_demand: 11.061, spot: 6.62}
  h200: {on_demand: 10.601, spot: 6.359}
  b200: {on_demand: 11.28, spot: 4.954, flex_start: 8.055}
