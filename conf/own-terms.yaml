# tempcf train --config conf/own-terms.yaml --features features --out model
# A custom model. docs/models.md lists the keys.
terms:
  - bias: user+activity
  - bias: item+features
  - bias: item_period
  - bias: user_day
  - {product: taste, rank: 16, left: [user+history, user*dev], right: [item+features]}
  - {product: transition, rank: 8, left: [previous_item], right: [item]}
