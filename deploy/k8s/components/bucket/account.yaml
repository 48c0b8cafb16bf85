# To do without keys, bind your cloud's role to this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: safelaunch
