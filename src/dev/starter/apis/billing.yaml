- tenant: acme
  name: billing
  team: finance
  tools:
    list_invoices: {effect: read}
    refund:
      effect: write
      # An argument that policy reads must have the type declared here.
      input_schema: {type: object, properties: {order: {type: string}, amount: {type: number}}}
