# Makes the pods' subdomain follow the Service's name under namePrefix.
nameReference:
  - kind: Service
    fieldSpecs:
      - {kind: Job, path: spec/template/spec/subdomain}
